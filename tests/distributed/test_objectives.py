"""Every objective gives the same run on another layout, and after a resume."""

import pytest

from tests.jobs import PIPELINE_2, SEQUENCE, TENSOR_2, assert_identical, assert_same_run
from tests.objectives.cases import CASES, words

SHORT = "train.steps=4 train.validate_every=4"
# Between them these hold every objective and decoder, and a mixture logs each component's loss.
TOGETHER = {
    "mixture": f"{CASES['mixture']} model.family=modern",
    "ul2": f"{CASES['ul2']} model.family=megatron",
    "emd-nsp": f"{CASES['emd']} {CASES['nsp']} objective.static_copies=2",
}
ALONE = [
    pytest.param(settings, id=case, marks=pytest.mark.slow) for case, settings in CASES.items() if "{" not in settings
]


def assert_alike_everywhere(trainings, settings, layout):
    settings = words(f"{settings} {SHORT}")
    alone, stopped = trainings.once(settings), trainings.run([*settings, "run.stop_step=2"])
    assert_identical(trainings.run(settings, folder=stopped.folder), alone)
    assert_same_run(trainings.run([*settings, *layout.split(), "train.micro_batch=3"], 4), alone)
    return alone


@pytest.mark.parametrize("settings", TOGETHER.values(), ids=TOGETHER)
def test_together(gapped, settings):
    alone = assert_alike_everywhere(gapped, settings, f"{TENSOR_2} {PIPELINE_2} {SEQUENCE} train.recompute=true")
    terms = [name for name in alone.metrics[-1] if name.startswith("loss_")]
    assert len(terms) > 1 and all(alone.metrics[-1][f"valid_{name}"] > 0 for name in terms)


@pytest.mark.parametrize("settings", ALONE)
def test_alone(gapped, settings):
    assert_alike_everywhere(gapped, settings, f"{TENSOR_2} {PIPELINE_2}")


@pytest.mark.parametrize(
    ("case", "ranks", "layout"),
    [
        pytest.param("emd-nsp", 2, "parallel.zero=3 train.micro_batch=1", marks=pytest.mark.slow),
        ("ul2", 4, "parallel.pipeline=4 train.micro_batch=2"),
    ],
)
def test_weights_used_twice_and_cuts_inside_the_decoder(gapped, case, ranks, layout):
    settings = words(f"{TOGETHER[case]} {SHORT}")
    assert_same_run(gapped.run([*settings, *layout.split()], ranks), gapped.once(settings))
