"""What a steady step of `bpdec-base` costs the host and the network, on each of 2 devices."""

from typing import NamedTuple

import pytest

from tests.cuda.base_model import RANKS, base_settings, make_text
from tests.cuda.counts import Counts, count
from tests.cuda.probes import events_in, trace_one_step
from tests.cuda.runs import WITHOUT_VALUES, train_on_cuda

pytestmark = pytest.mark.xdist_group("counts")  # on one worker, each case runs once and the first compiles for all

MAX_LAUNCHES = 750  # for each micro-batch
PADDING = 1.001  # of flat buffers, and the few scalars that a step sums


class Step(NamedTuple):
    micro_batches: int
    parameters: int
    ranks: list[Counts]
    kernels: set[str]


@pytest.fixture(scope="module", params=[(1, 1), (8, 1), (1, 2)], ids=["zero1", "accumulating", "zero2"])
def step(request, tmp_path_factory):
    (micro_batches, zero), folder = request.param, tmp_path_factory.mktemp("base")
    arguments = ["bpdec-base", *base_settings(make_text(folder), micro_batches, zero)]
    run = train_on_cuda(arguments, folder / "run", RANKS, [*WITHOUT_VALUES, trace_one_step], timeout=1200)
    assert len(run.reports) == RANKS and "changed nothing" not in run.outcome.stderr
    traces = [events_in(facts) for facts in run.reports]
    return Step(micro_batches, run.reports[0]["parameters"], list(map(count, traces)), {e.name for e in traces[0]})


def test_launches(step):
    for counts in step.ranks:
        assert counts.launches > 14 * 12 * step.micro_batches, "14 blocks make 12 matmuls each"
        assert counts.launches <= MAX_LAUNCHES * step.micro_batches


def test_local_layers_keep_to_the_same_limits(tmp_path):
    """ModernBERT with as many blocks as `bpdec-base`. The encoder's are all alike, so that one graph serves them."""
    alike = ["model.layer_types=[local]", "model.first_attention_norm=true", "model.export_as=none"]
    blocks = ["model.layers=13", "decoder.layers=1"]
    arguments = ["modernbert-base", *alike, *blocks, *base_settings(make_text(tmp_path), ranks=1)]
    run = train_on_cuda(arguments, tmp_path / "run", 1, [*WITHOUT_VALUES, trace_one_step], timeout=1200)
    assert "in local layers" in run.outcome.stderr
    events = events_in(run.reports[0])
    counts, names = count(events), [event.name for event in events]
    assert names.count("key_backward") == 14
    assert counts.launches <= MAX_LAUNCHES
    assert counts.synchronisations <= 1


def test_a_compiled_deberta_with_its_generator_never_waits_in_a_pass(toy):
    model = "model.family=deberta model.layers=1 model.heads=1 model.dropout=0.1 objective.kind=rtd decoder.layers=0"
    settings = f"{model} train.precision=bf16 train.compile=true train.steps=20 train.validate_every=20"
    run = toy.on_cuda(settings, probes=[*WITHOUT_VALUES, trace_one_step])
    assert "with relative terms" in run.outcome.stderr and "torch.compile is on" in run.outcome.stderr
    events = events_in(run.reports[0])
    names = [event.name for event in events]
    assert names.count("terms_backward") == names.count("forward") >= 2
    assert not [name for name in names if "atomic" in name or "embedding_backward_feature" in name]
    assert count(events).synchronisations <= 1  # for the step's metrics


def test_no_gradient_of_an_embedding_is_added_with_atomics(step):
    assert any("compute_grad_weight" in name for name in step.kernels)
    assert not [name for name in step.kernels if "atomic" in name or "embedding_backward_feature" in name]


def test_the_host_waits_once_at_most(step):
    for counts in step.ranks:
        assert counts.synchronisations <= 1
        assert counts.blocking_cpu_collectives == 0


def test_gradients_are_reduced_during_the_backward_pass(step):
    for counts in step.ranks:
        assert counts.reduced_bytes >= 4 * step.parameters
        assert counts.reduced_early_bytes >= 0.8 * counts.reduced_bytes


def test_no_more_is_sent_than_an_fp32_reduce_scatter_and_a_bf16_all_gather(step):
    gradients, weights = (size * step.parameters * (RANKS - 1) / RANKS for size in (4, 2))
    for counts in step.ranks:
        assert counts.sent_bytes <= (gradients + weights) * PADDING
        assert counts.unoverlapped_bytes <= (0.2 * gradients + weights) * PADDING
