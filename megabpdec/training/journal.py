"""What a run tells people: its resolved config, metrics.jsonl, TensorBoard, a log and a progress bar."""

import json
import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import yaml
from rich import progress as bars
from rich.console import Console

from megabpdec.config import Config
from megabpdec.files import atomic, sync
from megabpdec.logs import log_to_file
from megabpdec.training.board import open_board
from megabpdec.training.status import CONFIG, FIRST_VALIDATION, LOG, METRICS
from megabpdec.training.trackers import open_tracker

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10
Metrics = dict[str, float]


class Journal:
    """What the other ranks keep."""

    def record(self, metrics: Metrics) -> None:
        pass

    def record_start(self, validation: Metrics) -> None:
        pass

    def flush(self) -> None:
        pass


class MainJournal(Journal):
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
def open_journal(config: Config, done: int, last: int, is_main: bool) -> Iterator[Journal]:
    with ExitStack() as closing:
        yield MainJournal(config, done, last, closing) if is_main else Journal()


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
