"""Sends a run's stored scores to TensorBoard, wandb and MLflow. What one of them misses is sent the next time."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megabpdec.errors import UserError, one_line
from megabpdec.scoring.stored import RunScores
from megabpdec.training.metrics import TRACKER_IDS, TRACKER_IDS_FORMAT, StepMetrics, mlflow_name
from megabpdec.training.run_dir import SCORES
from megabpdec.utils.files import VersionedJson

log = logging.getLogger(__name__)

SENT_FORMAT = VersionedJson("sent", 1)
NOT_METRICS = ("score", "step", "trained_tokens", "lr", "kept_seed", "kept_epoch", "defaults")


def send_scores(scores: RunScores) -> None:
    by_key = {
        f"{task} {scores.plan.recipes[task]} {each['model_checksum'][:10]}": (each["step"], _metrics(task, each))
        for task, of_task in scores.by_task().items()
        for each in of_task
    }
    path = scores.run / SCORES / "sent.json"
    sent = {}
    with suppress(UserError, OSError):  # without this file, a score is at worst sent twice
        sent = SENT_FORMAT.read(path)
    for name in ("tensorboard", *scores.plan.track):
        unsent = [key for key in by_key if key not in sent.get(name, ())]
        if not unsent:
            continue
        steps = [by_key[key] for key in (by_key if name == "tensorboard" else unsent)]
        try:
            SENDERS[name](scores.run, sorted(steps, key=lambda each: each[0]))
        except Exception as error:  # the libraries' errors share no base class
            log.warning("Sending the scores to %s failed (%s). The next scorer tries again.", name, one_line(error))
        else:
            sent[name] = [*sent.get(name, ()), *unsent]
            SENT_FORMAT.write(path, sent)


def _metrics(task: str, scores: dict[str, Any]) -> dict[str, float]:
    others = {name: value for name, value in scores.items() if type(value) in (int, float) and name not in NOT_METRICS}
    return {f"score/{task}": scores["score"]} | {f"score/{task}/{name}": value for name, value in others.items()}


def _to_tensorboard(run: Path, steps: Sequence[StepMetrics]) -> None:
    """Replaces the file, since TensorBoard drops the later steps when it meets an earlier one."""
    from torch.utils.tensorboard import SummaryWriter

    folder = run / "tensorboard" / "scores"
    for path in folder.glob("events.out.tfevents.*"):
        path.unlink()
    with SummaryWriter(str(folder)) as writer:
        for step, metrics in steps:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)


def _to_wandb(run: Path, steps: Sequence[StepMetrics]) -> None:
    """To a run of its own beside the training's, since two processes can't log to one."""
    os.environ.pop("WANDB_SERVICE", None)  # the training job's, which ends with it
    import wandb

    id, settings = f"{_id_in('wandb', run)}-scores", wandb.Settings(console="off")
    with wandb.init(id=id, resume="allow", name=f"{run.name}-scores", dir=run, settings=settings) as tracked:
        tracked.define_metric("*", step_metric="step")
        for step, metrics in steps:
            tracked.log(metrics | {"step": step})


def _to_mlflow(run: Path, steps: Sequence[StepMetrics]) -> None:
    import mlflow
    from mlflow.entities import Metric

    now = int(time.time() * 1000)
    points = [Metric(mlflow_name(name), value, now, step) for step, metrics in steps for name, value in metrics.items()]
    mlflow.MlflowClient().log_batch(_id_in("mlflow", run), points)


def _id_in(tracker: str, run: Path) -> str:
    return str(TRACKER_IDS_FORMAT.read(run / TRACKER_IDS)[tracker])


SENDERS: dict[str, Callable[[Path, Sequence[StepMetrics]], None]] = {
    "tensorboard": _to_tensorboard,
    "wandb": _to_wandb,
    "mlflow": _to_mlflow,
}
