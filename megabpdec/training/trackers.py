"""Copies of a run's metrics for Weights & Biases or MLflow. Their own variables say where those go."""

import hashlib
import logging
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, Protocol

from megabpdec.config import Config
from megabpdec.errors import UserError
from megabpdec.stored import Format

log = logging.getLogger(__name__)

FORMAT = Format("trackers", 1)
IDS = "trackers.json"
SECONDS_TO_CLOSE = 20
MAX_UNSENT = 100_000  # batches that wait for a server to come back
MAX_MLFLOW_NAME = 250  # bytes, since its file store makes a file of each name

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
        from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

        self._client = mlflow.MlflowClient()
        self.id = str(mlflow.start_run(earlier, run_name=Path(config.run.dir).name).info.run_id)
        if not earlier:  # it refuses to change one
            mlflow.log_params(dict(_in_parts(config.flat(), MAX_PARAM_VAL_LENGTH)))

    def send(self, lines: Sequence[Line]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        points = [
            Metric(mlflow_name(name), value, now, step) for step, metrics in lines for name, value in metrics.items()
        ]
        self._client.log_batch(self.id, points)  # which splits them into batches that a server takes

    def close(self) -> None:
        self._client.set_terminated(self.id)


def mlflow_name(name: str) -> str:
    """A name that every MLflow store takes. Distinct names stay distinct, and each is the same after a resume."""
    flat = name.replace("/", " ")  # the file store can't hold both valid_loss and valid_loss/wiki
    allowed = re.sub(r"^\.|[^\w.\- ]", "_", flat)
    if allowed == flat and " " not in name and len(flat.encode()) <= MAX_MLFLOW_NAME:
        return flat
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{allowed.encode()[: MAX_MLFLOW_NAME - 9].decode(errors='ignore')}-{digest}"


def _in_parts(settings: Mapping[str, Any], length: int) -> Iterator[tuple[str, str]]:
    """A longer value, such as a list of shards, goes on under KEY.2, KEY.3 and so on."""
    for key, value in settings.items():
        text = str(value)
        for part, start in enumerate(range(0, max(len(text), 1), length), start=1):
            yield key if part == 1 else f"{key}.{part}", text[start : start + length]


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
        self._unsent: deque[list[Line]] = deque(maxlen=MAX_UNSENT)
        self._thread = Thread(target=self._deliver, name=name, daemon=True)
        self._thread.start()

    def add(self, step: int, scalars: dict[str, float]) -> None:
        self._waiting.put((step, scalars))

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join(SECONDS_TO_CLOSE)
        if self._thread.is_alive():
            log.warning("%s didn't take the last steps in time. metrics.jsonl has them all.", self._name)

    def _deliver(self) -> None:
        is_open = True
        while is_open:
            waiting = [self._waiting.get()]
            while not self._waiting.empty():
                waiting.append(self._waiting.get())
            is_open, lines = None not in waiting, [line for line in waiting if line]
            if lines and (error := _error_of(self._tracker.send, lines)):
                if not self._unsent:
                    log.warning("Sending to %s failed (%s). The steps will be sent again.", self._name, error)
                self._unsent.append(lines)
            elif lines:
                self._send_again()
        self._send_again()
        if error := _error_of(self._tracker.close):
            log.warning("The run in %s couldn't be marked as ended (%s).", self._name, error)

    def _send_again(self) -> None:
        """Once each, so that a batch which the server will never take holds up no other."""
        errors = [error for lines in self._unsent if (error := _error_of(self._tracker.send, lines))]
        self._unsent.clear()
        if errors:
            log.warning("%s didn't take some steps (%s). metrics.jsonl has them all.", self._name, errors[0])


def _error_of(call: Callable[..., None], *arguments: Any) -> Exception | None:
    try:
        call(*arguments)
    except Exception as error:  # the libraries' errors share no base
        return error
    return None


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
