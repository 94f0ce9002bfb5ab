import math
import warnings

import pytest
import torch

from megabpdec.bench import soundness
from megabpdec.bench.results import CheckFailed
from megabpdec.bench.soundness import SyncDetector, check_compiled_once, check_no_sync, check_same_curve


def curve(*losses, norm=2.0):
    return [{"loss": loss, "grad_norm": norm} for loss in losses]


@pytest.mark.parametrize(
    ("ours", "reference", "cause"),
    [
        (curve(10, 9.2, 8), curve(10, 9, 8), "losses differ by up to 2.22%"),
        (curve(10, math.nan, 8), curve(10, 9, 8), "not finite"),
        (curve(10, 9, 8, norm=2.2), curve(10, 9, 8), "norms differ"),
        (curve(10, 9, 8, norm=math.inf), curve(10, 9, 8), "norms differ"),
        (curve(10, 10, 10), curve(10, 10, 10), "fell too little"),
    ],
)
def test_curves_that_show_no_match_fail(ours, reference, cause):
    assert "within 5.6e-03" in check_same_curve(curve(10, 9.05, 8), curve(10, 9, 8), "bf16")["detail"]
    with pytest.raises(CheckFailed, match=cause):
        check_same_curve(ours, reference, "bf16")


def test_a_new_shape_after_the_warm_up_counts_as_recompilation():
    function, counts = torch.compile(lambda values: values + 1, backend="eager", dynamic=False), []
    for size in (2, 2, 3):
        before = soundness._compiled_graphs()
        function(torch.ones(size))
        counts.append(soundness._compiled_graphs() - before)
    assert check_compiled_once(True, counts[0], counts[1])["detail"].startswith("1 graphs")
    with pytest.raises(CheckFailed, match="1 more graphs"):
        check_compiled_once(True, counts[0], counts[2])


def test_a_wait_is_noted_inside_a_backward_pass_and_not_after_it(monkeypatch):
    modes = ["default"]
    monkeypatch.setattr(soundness, "_set_sync_mode", modes.append)

    def wait(_):
        if modes[-1] == "warn":
            warnings.warn("called a synchronizing CUDA operation (Triggered internally)", stacklevel=1)

    detector, values = SyncDetector(), torch.ones(1, requires_grad=True)
    with detector.watching_passes():
        values.sum().backward()
        wait(None)
        assert detector.passes_watched == 1 and not detector.locations
        values.register_hook(wait)
        values.sum().backward()
    with pytest.raises(CheckFailed, match=r"the host waits at .*test_soundness.py:\d+"):
        check_no_sync(detector, torch.device("cpu"))
