"""The training loop as it runs on a GPU, where each step's results are read a step late. Here the ranks are CPUs."""

import signal

from megabpdec.training import trainer
from tests.jobs import assert_identical
from tests.sabotage import STEP, at, each, send
from tests.training.test_bad_steps import spoil_a_gradient


def run_ahead():
    trainer.runs_ahead, trainer.SLOW_STEP_SECONDS = lambda _: True, 1000


def test_a_signal_stops_all_ranks_a_step_later_and_the_resumed_run_is_the_same(trainings, tmp_path):
    stopped = trainings.run("", 2, tmp_path, before=each(run_ahead, at(STEP, send(signal.SIGTERM), call=2, rank=1)))
    assert stopped.column("step") == [1, 2, 3] and stopped.kept == ["step-00000003"]
    assert_identical(trainings.run("", 2, tmp_path, before=run_ahead), trainings.once("", 2))


def test_a_skipped_step_is_counted_and_puts_off_a_save_as_it_does_without_running_ahead(trainings):
    settings, spoil = "checkpoint.every=4 checkpoint.keep=9 train.validate_every=0", at(STEP, spoil_a_gradient, call=4)
    ahead, plain = (trainings.run(settings, before=hooks) for hooks in (each(run_ahead, spoil), spoil))
    assert ahead.kept == plain.kept == ["step-00000005", "step-00000008", "step-00000010"]
    assert_identical(ahead, plain)
