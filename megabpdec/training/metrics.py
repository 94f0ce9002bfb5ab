"""A run's metrics and logging: step timing, metrics.jsonl, TensorBoard, the progress bar, wandb and MLflow."""

import hashlib
import json
import logging
import math
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
import yaml
from tensorboard.compat.proto.summary_pb2 import Summary

from megabpdec.config import Config
from megabpdec.errors import UserError, one_line
from megabpdec.training.run_dir import CONFIG, FIRST_VALIDATION, LOG, METRICS
from megabpdec.utils.files import VersionedJson, atomic, sync
from megabpdec.utils.logging import ProgressBar, log_to_file

log = logging.getLogger(__name__)

Metrics = dict[str, float]
StepMetrics = tuple[int, Metrics]


class PendingStep:
    """The metrics of a step that a GPU may still be computing. The host runs ahead, so CUDA events time the step."""

    def __init__(self, step: int, device: torch.device, peak_flops: float, world_size: int) -> None:
        self.step, self._device, self._peak_flops, self._world_size = step, device, peak_flops, world_size
        self._began, self._began_on_host = self._now(), time.perf_counter()

    def data_loaded(self, flops_per_token: float) -> None:
        self._flops_per_token, self._data_seconds = flops_per_token, time.perf_counter() - self._began_on_host

    def launched(self, metrics: dict[str, Any]) -> None:
        """Starts one asynchronous copy of all the tensors among `metrics` to the host."""
        self._metrics = metrics
        self._tensor_names = [name for name, value in metrics.items() if torch.is_tensor(value)]
        self._values = torch.stack([metrics[name] for name in self._tensor_names]).to("cpu", non_blocking=True)
        self._ended = self._now()

    def read(self) -> Metrics:
        """Waits for this step, and for no later one."""
        if self._device.type == "cuda":
            self._ended.synchronize()
            self.seconds = self._began.elapsed_time(self._ended) / 1e3
        else:
            self.seconds = self._ended - self._began
        tokens_per_s = self._metrics["tokens"] / self.seconds
        flops_per_rank = self._flops_per_token * tokens_per_s / self._world_size
        return {
            "step": self.step,
            **self._metrics,
            **dict(zip(self._tensor_names, self._values.tolist(), strict=True)),
            "tokens_per_s": tokens_per_s,
            "tflops": flops_per_rank / 1e12,
            "mfu": flops_per_rank / self._peak_flops,
            "data_wait": min(1, self._data_seconds / self.seconds),
        }

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


class MetricsLogger:
    """Logs nothing. Every rank but rank 0 has one."""

    def begin_phase(self, config: Config) -> None:
        pass

    def log_step(self, metrics: Metrics) -> None:
        pass

    def log_first_validation(self, metrics: Metrics) -> None:
        pass

    def flush(self) -> None:
        pass


class MainRankLogger(MetricsLogger):
    def __init__(self, config: Config, done: int, last: int, stack: ExitStack) -> None:
        """The run is about to take the steps from `done` + 1 to `last`. `stack` closes what is opened here."""
        folder = Path(config.run.dir)
        self._config, self._path, self._logged_steps = config, folder / METRICS, (done + 1, last)
        settings = config.updated("run", dir=None).model_dump(mode="json", warnings=False)  # or a copy would train here
        with atomic(folder / CONFIG) as temporary:  # PyYAML spells values so that readers of YAML 1.1 and 1.2 agree
            temporary.write_bytes(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, encoding="utf-8"))
        stack.enter_context(log_to_file(folder / LOG))
        _set_aside_lines_after(self._path, done)
        self._file = stack.enter_context(self._path.open("a", buffering=1))
        self._tensorboard = stack.enter_context(_open_tensorboard(folder / "tensorboard", done + 1 if done else 0))
        self._trackers = [stack.enter_context(closing(open_tracker(name, config))) for name in config.run.track]
        self._bar = stack.enter_context(ProgressBar("training", last, "steps", done))

    def begin_phase(self, config: Config) -> None:
        self._config = config

    def log_step(self, metrics: Metrics) -> None:
        step = int(metrics["step"])
        self._file.write(_json_line(metrics))
        detail = f"loss {metrics['loss']:.4f}, {metrics['tokens_per_s']:,.0f} tokens/s, MFU {metrics['mfu']:.0%}"
        self._bar.update(step, detail, log_now=step in self._logged_steps)
        self._publish(step, metrics)

    def log_first_validation(self, metrics: Metrics) -> None:
        """The validation before step 1 has a file of its own, since metrics.jsonl has one line for each step."""
        with atomic(self._path.with_name(FIRST_VALIDATION)) as temporary:
            temporary.write_text(_json_line({"step": 0} | metrics))
        self._publish(0, metrics)

    def flush(self) -> None:
        """Called before a checkpoint is published, so that a crash can't lose its steps' lines. Thread-safe."""
        sync(self._path)

    def _publish(self, step: int, metrics: Metrics) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value) and name != "step"}
        # One event for the step: `add_scalar` would make one for each metric, and reopen the file for each.
        summary = Summary(value=[{"tag": name, "simple_value": value} for name, value in finite.items()])
        self._tensorboard.file_writer.add_summary(summary, step)
        for tracker in self._trackers:
            tracker.add(step, finite)
        if "valid_loss" in metrics:
            log.info("validation at step %s: %s", f"{step:,}", describe_validation(metrics, self._config))


def describe_validation(metrics: Metrics, config: Config) -> str:
    """Leads with the loss of the model that `export` writes. `Trainer.validate` defines the metrics."""
    if config.objective.detects:
        return (
            f"the exported model (the discriminator) has loss {metrics['valid_export_loss']:.4f}, and finds "
            f"{metrics['valid_detection_recall']:.1%} of the replaced tokens; the generator has loss "
            f"{metrics['valid_loss_generator']:.4f}, and replaces {metrics['valid_replaced_share']:.1%} of all tokens"
        )
    loss = f"loss {metrics['valid_loss']:.4f}"
    if math.isfinite(metrics["valid_mask_accuracy"]):
        loss += f", {metrics['valid_mask_accuracy']:.1%} of masked tokens right"
    exported = f"the exported model (the encoder alone) has loss {metrics['valid_export_loss']:.4f}"
    if config.decoder.rules.is_seq2seq:
        parts = [f"the exported model (encoder and decoder) has {loss}"]
    elif config.decoder.layers:
        parts = [exported, f"with the pretraining decoder, {loss}"]
    elif config.objective.hides_keys:
        parts = [exported, f"with keys hidden as in pretraining, {loss}"]
    elif len({component.head for component in config.objective.components.values()}) > 1:
        parts = [exported, f"with each objective's own head, {loss}"]
    else:
        parts = [f"the exported model has {loss}"]
    for name, value in metrics.items():
        if name.startswith(("valid_loss_", "valid_loss/", "valid_pair_")) and math.isfinite(value):
            parts.append(f"{name} {value:.4f}")
    return "; ".join(parts)


def _json_line(metrics: Metrics) -> str:
    """JSON has null, but no NaN."""
    return json.dumps({name: value if math.isfinite(value) else None for name, value in metrics.items()}) + "\n"


def _set_aside_lines_after(path: Path, step: int) -> None:
    """Moves the lines of steps that will be taken again, and any line that a crash cut short, to another file."""

    def stays(line: bytes) -> bool:
        try:
            return line.endswith(b"\n") and json.loads(line)["step"] <= step
        except (ValueError, KeyError, TypeError):
            return False

    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    leaving = [line for line in lines if not stays(line)]
    if not leaving:
        return
    aside = path.with_name("metrics.superseded.jsonl")
    with aside.open("ab") as file:
        file.writelines(line.rstrip(b"\n") + b"\n" for line in leaving)
    with atomic(path) as temporary:
        temporary.write_bytes(b"".join(line for line in lines if stays(line)))
    log.warning("Resuming after step %d, so %d lines of %s moved to %s.", step, len(leaving), path, aside.name)


@contextmanager
def _open_tensorboard(folder: Path, first_step: int) -> Iterator[Any]:
    """On a full disk the writer's thread would print a traceback. Its next call here raises the same error anyway."""
    from torch.utils.tensorboard import SummaryWriter  # on rank 0 alone: it imports TensorFlow, if that is installed

    usual_hook = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        if failure.exc_value is not getattr(failure.thread, "exception", None):
            usual_hook(failure)

    threading.excepthook = hook
    try:
        with SummaryWriter(str(folder), purge_step=first_step, max_queue=1000) as writer:
            yield writer
    finally:
        threading.excepthook = usual_hook


TRACKER_IDS, TRACKER_IDS_FORMAT = "trackers.json", VersionedJson("trackers", 1)
SECONDS_TO_CLOSE = 20
MAX_UNSENT = 100_000  # batches that wait for a server to come back
MAX_MLFLOW_NAME = 250  # bytes, since its file store makes a file of each name


class Tracker(NamedTuple):
    """A run in an experiment tracker. Each library's own environment variables say where the metrics go."""

    id: str
    send: Callable[[Sequence[StepMetrics]], None]
    close: Callable[[], None]


def _start_wandb(folder: Path, settings: Mapping[str, Any], run_id: str | None) -> Tracker:
    import wandb

    run = wandb.init(id=run_id, resume="allow", name=folder.name, dir=folder, settings=wandb.Settings(console="off"))
    run.config.update(settings, allow_val_change=True)
    run.define_metric("*", step_metric="step")  # wandb's own counter would drop steps that are taken again

    def send(steps: Sequence[StepMetrics]) -> None:
        for step, metrics in steps:
            run.log(metrics | {"step": step})

    return Tracker(run.id, send, run.finish)


def _start_mlflow(folder: Path, settings: Mapping[str, Any], earlier_id: str | None) -> Tracker:
    import mlflow
    from mlflow.entities import Metric
    from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

    client, run_id = mlflow.MlflowClient(), mlflow.start_run(earlier_id, run_name=folder.name).info.run_id
    if not earlier_id:  # MLflow refuses to change a parameter
        mlflow.log_params(dict(_split_long_values(settings, MAX_PARAM_VAL_LENGTH)))

    def send(steps: Sequence[StepMetrics]) -> None:
        now = int(time.time() * 1000)
        points = [Metric(mlflow_name(name), values[name], now, step) for step, values in steps for name in values]
        client.log_batch(run_id, points)

    return Tracker(run_id, send, lambda: client.set_terminated(run_id))


def mlflow_name(name: str) -> str:
    """A name that every MLflow store accepts. Distinct names stay distinct, and each is the same after a resume."""
    flat = name.replace("/", " ")  # the file store can't hold both valid_loss and valid_loss/wiki
    allowed = re.sub(r"^\.|[^\w.\- ]", "_", flat)
    if allowed == flat and " " not in name and len(flat.encode()) <= MAX_MLFLOW_NAME:
        return flat
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{allowed.encode()[: MAX_MLFLOW_NAME - 9].decode(errors='ignore')}-{digest}"


def _split_long_values(settings: Mapping[str, Any], length: int) -> Iterator[tuple[str, str]]:
    """A longer value, such as a list of shards, continues under NAME.2, NAME.3 and so on."""
    for name, value in settings.items():
        text = str(value)
        for part, start in enumerate(range(0, max(len(text), 1), length), start=1):
            yield name if part == 1 else f"{name}.{part}", text[start : start + length]


class AsyncTracker:
    """Sends from a daemon thread, so that a slow or lost server never stalls or ends a run.

    The libraries' own asynchronous modes don't promise that. MLflow's drops the steps of an outage, and at exit both
    wait for the server with no time limit.
    """

    def __init__(self, name: str, tracker: Tracker) -> None:
        self._name, self._tracker = name, tracker
        self._queue: SimpleQueue[StepMetrics | None] = SimpleQueue()  # None ends the thread
        self._unsent: deque[list[StepMetrics]] = deque(maxlen=MAX_UNSENT)
        self._thread = threading.Thread(target=self._send_until_closed, name=name, daemon=True)
        self._thread.start()

    def add(self, step: int, metrics: Metrics) -> None:
        self._queue.put((step, metrics))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(SECONDS_TO_CLOSE)
        if self._thread.is_alive():
            log.warning("%s didn't take the last steps in time. metrics.jsonl has them all.", self._name)

    def _send_until_closed(self) -> None:
        queued: list[StepMetrics | None] = []
        while None not in queued:
            queued = [self._queue.get() for _ in range(max(1, self._queue.qsize()))]
            steps = [item for item in queued if item]
            if steps and (error := _error_of(self._tracker.send, steps)):
                if not self._unsent:
                    log.warning("Sending to %s failed (%s). The steps will be sent again.", self._name, error)
                self._unsent.append(steps)
            else:
                self._retry()
        self._retry()
        if error := _error_of(self._tracker.close):
            log.warning("The run in %s couldn't be marked as ended (%s).", self._name, error)

    def _retry(self) -> None:
        """Each batch is retried once, so that one which the server will never accept holds up no other."""
        errors = [error for steps in self._unsent if (error := _error_of(self._tracker.send, steps))]
        self._unsent.clear()
        if errors:
            log.warning("%s didn't take some steps (%s). metrics.jsonl has them all.", self._name, errors[0])


def _error_of(call: Callable[..., None], *arguments: Any) -> Exception | None:
    try:
        call(*arguments)
    except Exception as error:  # the libraries' errors share no base class
        return error
    return None


def check_trackers(config: Config) -> None:
    for name in config.run.track:
        if find_spec(name) is None:
            raise UserError(f"run.track={name} needs a package that isn't installed. Run `pip install {name}`.")


def open_tracker(name: str, config: Config) -> AsyncTracker:
    """A resumed run continues under the id that it had."""
    path = Path(config.run.dir, TRACKER_IDS)
    ids = TRACKER_IDS_FORMAT.read(path) if path.is_file() else {}
    try:
        tracker = {"wandb": _start_wandb, "mlflow": _start_mlflow}[name](path.parent, config.flat(), ids.get(name))
    except Exception as error:
        anew = f" To start a new run in {name}, remove {path}." if name in ids else ""
        raise UserError(f"{name} can't start ({one_line(error)}). Check its setup, or unset run.track.{anew}") from None
    TRACKER_IDS_FORMAT.write(path, ids | {name: tracker.id})
    return AsyncTracker(name, tracker)
