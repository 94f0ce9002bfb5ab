import os
from functools import partial
from itertools import chain, repeat
from types import SimpleNamespace

import pytest
import torch

from megabpdec.bench import results
from megabpdec.bench.results import CheckFailed, Side, Worker, add_results, compare, new_report, report_lines

CPU = torch.device("cpu")


@pytest.fixture
def side(monkeypatch):
    """Makes sides whose calls cover 100 tokens in the given seconds of a pretended clock, and then fail."""
    clock = SimpleNamespace(now=0.0, calls=[])
    monkeypatch.setattr(results, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def make(name, durations, is_ours=False):
        durations = iter(durations)

        def work():
            clock.now += next(durations, None) or 1 / 0
            clock.calls.append(name)
            return 100

        return Side(name, lambda: work, is_ours)

    make.calls = clock.calls
    return make


def test_sides_take_turns_and_ratios_pair_them(side):
    ours, peer = compare([side("a", [50, 50, 1, 2, 4]), side("b", [90, 90, 4, 2, 8])], 3, CPU)
    assert "".join(side.calls) == "aabb" + "ababab"
    assert ours == {"side": "a", "status": "ok", "tokens_per_s": 50}
    assert peer == {"side": "b", "status": "ok", "tokens_per_s": 25, "ratio": 2, "lowest": 1, "highest": 4}


def test_quick_work_is_repeated_without_changing_its_rate(side):
    (row,) = compare([side("a", chain([5], repeat(1 / 128)))], 1, CPU)
    assert row["tokens_per_s"] == 12800 and len(side.calls) == 2 + 7


@pytest.mark.parametrize(("is_ours", "status"), [(False, "unavailable"), (True, "failed")])
@pytest.mark.parametrize("good_calls", [0, 3])
def test_a_failure_costs_only_its_own_side(side, good_calls, is_ours, status):
    rows = compare([side("a", repeat(1)), side("b", [1] * good_calls, is_ours), side("c", repeat(2))], 2, CPU)
    assert rows[1] == {"side": "b", "status": status, "cause": "ZeroDivisionError: division by zero"}
    assert rows[2]["ratio"] == 2

    report = new_report("bench", machine={"cores": 2})
    add_results(report, "suite", rows)
    lines = list(report_lines(report))
    assert report["ok"] != is_ours and ("FAILED: suite" in lines[-1]) == is_ours
    assert "b: ZeroDivisionError: division by zero" in lines


def test_a_process_that_dies_is_a_failure_and_not_a_hang():
    with Worker(partial(map, os._exit, [9])) as process, pytest.raises(CheckFailed, match="ended with the status 9"):
        process.receive()


def test_a_process_gives_its_values_and_then_its_error():
    with Worker(partial(map, int, ["1", "2", "x"])) as process:
        assert [process.receive(), process.advance()] == [1, 2]
        with pytest.raises(CheckFailed, match="ValueError: invalid literal"):
            process.advance()
