"""A step's metrics, which a GPU may still be computing when the host moves on.

Scalars for TensorBoard. PyTorch's writer has a thread of its own, which meets a full disk with a traceback.

Copies of a run's metrics for Weights & Biases or MLflow. Their own variables say where those go.

What a run tells people: its resolved config, metrics.jsonl, TensorBoard, a log and a progress bar.
"""

import hashlib
import json
import logging
import math
import os
import re
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, BinaryIO, Protocol

import torch
import yaml
from rich import progress as bars
from rich.console import Console
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from megabpdec.config import Config
from megabpdec.errors import UserError
from megabpdec.training.run_dir import CONFIG, FIRST_VALIDATION, LOG, METRICS
from megabpdec.utils.files import VersionedJson, atomic, sync
from megabpdec.utils.logging import log_to_file

log = logging.getLogger(__name__)


Metrics = dict[str, float]


class PendingStep:
    """Make one as a step begins. On a GPU the step is timed there, since the host's clock runs ahead."""

    def __init__(self, step: int, device: torch.device, peak_flops: float, ranks: int) -> None:
        self.step, self._device, self._peak_flops, self._ranks = step, device, peak_flops, ranks
        self._began = self._now()

    def launched(self, metrics: dict[str, Any], flops_per_token: float, seconds_waited: float) -> None:
        """Starts copying the tensors among `metrics` to the host, all at once."""
        self._metrics, self._flops_per_token, self._seconds_waited = metrics, flops_per_token, seconds_waited
        self._names = [name for name, value in metrics.items() if torch.is_tensor(value)]
        self._values = torch.stack([metrics[name] for name in self._names]).to("cpu", non_blocking=True)
        self._ended = self._now()

    def read(self) -> Metrics:
        """Waits for this step, and for no later one."""
        if self._device.type == "cuda":
            self._ended.synchronize()
            self.seconds = self._began.elapsed_time(self._ended) / 1e3
        else:
            self.seconds = self._ended - self._began
        tokens_per_s = self._metrics["tokens"] / self.seconds
        rate = self._flops_per_token * tokens_per_s / self._ranks
        return {
            "step": self.step,
            **self._metrics | dict(zip(self._names, self._values.tolist(), strict=True)),
            "tokens_per_s": tokens_per_s,
            "tflops": rate / 1e12,
            "mfu": rate / self._peak_flops,
            "data_wait": min(1, self._seconds_waited / self.seconds),
        }

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


class Board:
    def __init__(self, file: BinaryIO, first_step: int) -> None:
        self._records = RecordWriter(file)
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log={"status": SessionLog.START})  # hides the steps that are taken again

    def add(self, step: int, scalars: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._write(step=step, summary={"value": values})

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


@contextmanager
def open_board(folder: Path, first_step: int) -> Iterator[Board]:
    folder.mkdir(exist_ok=True)
    with (folder / f"events.out.tfevents.{time.time():017.6f}.{socket.gethostname()}.{os.getpid()}").open("wb") as file:
        yield Board(file, first_step)


FORMAT = VersionedJson("trackers", 1)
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


SECONDS_BETWEEN_LINES = 10


class MetricsLogger:
    """What the other ranks keep."""

    def record(self, metrics: Metrics) -> None:
        pass

    def record_start(self, validation: Metrics) -> None:
        pass

    def flush(self) -> None:
        pass


class MainJournal(MetricsLogger):
    def __init__(self, config: Config, done: int, last: int, closing: ExitStack) -> None:
        folder = Path(config.run.dir)
        with atomic(folder / CONFIG) as draft:
            settings = config.model_dump(mode="json")
            settings["run"]["dir"] = None  # or a copy of this file would train in this folder
            draft.write_bytes(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, encoding="utf-8"))
        closing.enter_context(log_to_file(folder / LOG))
        self._path = folder / METRICS
        _set_aside_after(self._path, done)
        self._lines = closing.enter_context(self._path.open("a", buffering=1))
        board = closing.enter_context(open_board(folder / "tensorboard", first_step=done + 1 if done else 0))
        self._copies = [closing.enter_context(open_tracker(name, config)).add for name in config.run.track]
        self._copies.append(board.add)

        console = Console(stderr=True)
        columns = (bars.BarColumn(), bars.TextColumn("{task.description}"))
        self._bar = closing.enter_context(bars.Progress(*columns, console=console, disable=not console.is_terminal))
        self._task = self._bar.add_task("starting", total=last, completed=done)
        self._last, self._next_line = last, 0.0
        self._times = deque([time.monotonic()], maxlen=200)

    def record(self, metrics: Metrics) -> None:
        step = int(metrics["step"])
        self._lines.write(_as_line(metrics))

        self._times.append(now := time.monotonic())
        left = timedelta(seconds=round((now - self._times[0]) / (len(self._times) - 1) * (self._last - step)))
        loss, speed, mfu = metrics["loss"], metrics["tokens_per_s"], metrics["mfu"]
        status = f"step {step}/{self._last}  loss {loss:.4f}  {speed:,.0f} tokens/s  {mfu:.0%} mfu  {left} left"
        self._bar.update(self._task, completed=step, description=status)
        if now >= self._next_line or step == self._last:
            self._next_line = now + SECONDS_BETWEEN_LINES
            log.info(status, extra={"is_on_screen": not self._bar.disable})
        self._pass_on(step, metrics)

    def record_start(self, validation: Metrics) -> None:
        """In a file of its own, since metrics.jsonl has one line for each step."""
        with atomic(self._path.with_name(FIRST_VALIDATION)) as draft:
            draft.write_text(_as_line({"step": 0} | validation))
        self._pass_on(0, validation)
        self._times[0] = time.monotonic()  # so that the time left doesn't count it as part of a step

    def _pass_on(self, step: int, metrics: Metrics) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value) and name != "step"}
        for add in self._copies:
            add(step, finite)
        if validation := [f"{name} {value:.4f}" for name, value in finite.items() if name.startswith("valid_")]:
            log.info("step %d  %s", step, "  ".join(validation))

    def flush(self) -> None:
        """Before a checkpoint, so that no step that it holds can be missing from the metrics. From any thread."""
        sync(self._path)


@contextmanager
def open_journal(config: Config, done: int, last: int, is_main: bool) -> Iterator[MetricsLogger]:
    with ExitStack() as closing:
        yield MainJournal(config, done, last, closing) if is_main else MetricsLogger()


def _as_line(metrics: Metrics) -> str:
    """JSON has null, but no NaN."""
    return json.dumps({name: value if math.isfinite(value) else None for name, value in metrics.items()}) + "\n"


def _set_aside_after(path: Path, step: int) -> None:
    """Move out the lines of steps that will be taken again, and any line that a crash cut short."""

    def stays(line: bytes) -> bool:
        try:
            return line.endswith(b"\n") and json.loads(line)["step"] <= step
        except (ValueError, KeyError, TypeError):
            return False

    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    if not (leaving := [line for line in lines if not stays(line)]):
        return
    aside = path.with_name("metrics.superseded.jsonl")
    with aside.open("ab") as file:
        file.writelines(line.rstrip(b"\n") + b"\n" for line in leaving)
    with atomic(path) as draft:
        draft.write_bytes(b"".join(line for line in lines if stays(line)))
    log.warning("Going on from step %d, so %d lines of %s moved to %s.", step, len(leaving), path, aside.name)
