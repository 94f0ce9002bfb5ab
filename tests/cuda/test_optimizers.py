"""What StableAdamW and Muon add to a steady step in bf16, compared with AdamW."""

import pytest

from tests.cuda.counts import count
from tests.cuda.probes import events_in, trace_one_step
from tests.cuda.runs import WITHOUT_VALUES

DEEP = "model.layers=12 train.precision=bf16 train.steps=10 train.validate_every=0"  # over 150 weights


def counts_of(toy, name):
    run = toy.on_cuda(f"{DEEP} optimizer.name={name}", 2, probes=[*WITHOUT_VALUES, trace_one_step])
    assert "changed nothing" not in run.outcome.stderr
    return count(events_in(run.reports[0]))


@pytest.fixture(scope="module")
def adamw(toy):
    return counts_of(toy, "adamw")


@pytest.mark.parametrize(("name", "most_launches"), [("stable_adamw", 70), ("muon", 170)])
def test_an_update_takes_few_launches_and_never_makes_the_host_wait(toy, adamw, name, most_launches):
    counts = counts_of(toy, name)
    print(f"\n{name}: {counts}\nadamw: {adamw}")
    assert 0 < counts.launches - adamw.launches <= most_launches
    assert counts.synchronisations == adamw.synchronisations
