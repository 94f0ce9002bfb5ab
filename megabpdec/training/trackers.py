"""Copies of a run's metrics for Weights & Biases or MLflow. Their own variables say where those go."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Protocol

from megabpdec.config import Config
from megabpdec.errors import UserError
from megabpdec.stored import Format

log = logging.getLogger(__name__)

FORMAT = Format("trackers", 1)
IDS = "trackers.json"
SECONDS_TO_CLOSE = 20

Line = tuple[int, dict[str, float]]  # a step, and its finite metrics


class Tracker(Protocol):
    id: str

    def send(self, lines: Sequence[Line]) -> None: ...

    def close(self) -> None: ...


class WeightsAndBiases:
    def __init__(self, config: Config, earlier: str | None) -> None:
        import wandb

        folder, settings = Path(config.run.dir), wandb.Settings(console="off")
        self._run = wandb.init(id=earlier, resume="allow", name=folder.name, dir=folder, settings=settings)
        self._run.config.update(config.flat(), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # its own counter would drop steps that are taken again
        self.id = str(self._run.id)

    def send(self, lines: Sequence[Line]) -> None:
        for step, metrics in lines:
            self._run.log(metrics | {"step": step})

    def close(self) -> None:
        self._run.finish()


class MLflow:
    def __init__(self, config: Config, earlier: str | None) -> None:
        import mlflow

        self._client = mlflow.MlflowClient()
        self.id = str(mlflow.start_run(earlier, run_name=Path(config.run.dir).name).info.run_id)
        if not earlier:  # it refuses to change one
            mlflow.log_params(config.flat())

    def send(self, lines: Sequence[Line]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        points = [Metric(name, value, now, step) for step, metrics in lines for name, value in metrics.items()]
        self._client.log_batch(self.id, points)

    def close(self) -> None:
        self._client.set_terminated(self.id)


TRACKERS: dict[str, Callable[[Config, str | None], Tracker]] = {"wandb": WeightsAndBiases, "mlflow": MLflow}


def check_trackers(config: Config) -> None:
    for name in config.run.track:
        if find_spec(name) is None:
            raise UserError(f"run.track={name} needs a package that isn't installed. Run `pip install {name}`.")


class Courier:
    """Sends from a thread, so that a slow or lost server never holds up training."""

    def __init__(self, name: str, tracker: Tracker) -> None:
        self._name, self._tracker = name, tracker
        self._waiting: SimpleQueue[Line | None] = SimpleQueue()
        self._thread = Thread(target=self._deliver, name=name, daemon=True)
        self._thread.start()

    def add(self, step: int, scalars: dict[str, float]) -> None:
        if self._thread.is_alive():
            self._waiting.put((step, scalars))

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join(SECONDS_TO_CLOSE)
        if self._thread.is_alive():
            log.warning("%s didn't take the last steps in time. metrics.jsonl has them all.", self._name)

    def _deliver(self) -> None:
        try:
            while True:
                lines = [self._waiting.get()]
                while not self._waiting.empty():
                    lines.append(self._waiting.get())
                self._tracker.send([line for line in lines if line])
                if lines[-1] is None:
                    return self._tracker.close()
        except Exception as error:  # the libraries' errors share no base
            log.warning("%s gets no more steps from this job (%s). metrics.jsonl has them all.", self._name, error)


@contextmanager
def open_tracker(name: str, config: Config) -> Iterator[Courier]:
    """A run that resumes goes on under the id that it had."""
    path = Path(config.run.dir, IDS)
    ids = FORMAT.read(path) if path.is_file() else {}
    try:
        tracker = TRACKERS[name](config, ids.get(name))
    except Exception as error:
        anew = f" To start a new run there, remove {path}." if name in ids else ""
        cause = " ".join(str(error).split())
        raise UserError(f"{name} can't start ({cause}). Check its variables, or leave out run.track.{anew}") from None
    FORMAT.write(path, ids | {name: tracker.id})
    courier = Courier(name, tracker)
    try:
        yield courier
    finally:
        courier.close()
