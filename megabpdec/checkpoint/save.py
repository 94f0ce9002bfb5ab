"""Writing a checkpoint: every rank writes its share, and one rename makes it visible."""

from pathlib import Path

from torch import Tensor

from megabpdec.checkpoint.format import (
    CHECKSUMS,
    RECORD,
    TOKENIZER,
    WEIGHTS,
    Record,
    checksum,
    tensor_file,
    write_tensors,
)
from megabpdec.checkpoint.history import History
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.files import publish, sync, write_json
from megabpdec.parallel.engine import Engine
from megabpdec.parallel.optimizer import MOMENTS


def save_checkpoint(engine: Engine, record: Record, tokenizer: Tokenizer, history: History, prune: bool) -> Path:
    world, step = engine.layout.world, record.progress.step
    draft = history.folder / f".step-{step}.partial"
    engine.check_copies()
    with world.together():
        if world.is_main:
            history.remove_drafts()
            draft.mkdir(parents=True)

    checksums: dict[str, str] = {}
    writers: dict[str, int] = {}
    for kind in (WEIGHTS, *MOMENTS):  # one kind at a time, so a rank holds a third of its share
        tensors = dict(engine.gather(None if kind == WEIGHTS else kind))
        with world.together():
            mine = _write(tensors, draft / tensor_file(kind, world.rank))
            for rank, (names, files) in enumerate(world.exchange((list(tensors), mine))):
                writers |= dict.fromkeys(names, rank)
                checksums |= files
        del tensors

    with world.together():
        if world.is_main:
            tokenizer.save(draft / TOKENIZER)
            write_json(draft / RECORD, record.model_copy(update={"writers": writers}).model_dump(mode="json"))
            for path in [draft / RECORD, *(draft / TOKENIZER).iterdir()]:
                checksums[str(path.relative_to(draft))] = checksum(path)
            (draft / CHECKSUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in checksums.items()))
            if history.path(step).exists():
                history.set_aside(step, "damaged")
            publish(draft, history.path(step))
            if prune:
                history.prune(step, record.config.checkpoint.keep, record.config.checkpoint.milestones)
    return history.path(step)


def _write(tensors: dict[str, Tensor], path: Path) -> dict[str, str]:
    if not tensors:
        return {}
    write_tensors(tensors, path)
    sync(path)
    return {path.name: checksum(path)}
