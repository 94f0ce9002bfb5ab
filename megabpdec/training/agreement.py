"""Checking that every rank made the same run of its command: nodes can hold other files, or other hardware."""

import logging

from megabpdec.errors import UserError
from megabpdec.parallel.world import World
from megabpdec.training.run import Run

log = logging.getLogger(__name__)

COMPARED_BY_CONTENT = ("data.train", "data.valid", "data.tokenizer", "data.cache", "model.init_from")


def check_ranks_agree(run: Run, precision: str, kernel: str, world: World) -> None:
    facts = {key: value for key, value in run.config.flat().items() if key not in COMPARED_BY_CONTENT} | {
        "the training data": run.corpus.identity,
        "the validation data": run.held_out and run.held_out.identity,
        "the tokenizer": (run.tokenizer.fingerprint, run.tokenizer.roles),
        "the precision": precision,
    }
    everyone = world.exchange((facts, kernel))
    for rank, (theirs, _) in enumerate(everyone):
        if different := [name for name, value in everyone[0][0].items() if theirs.get(name) != value]:
            raise UserError(
                f"Ranks 0 and {rank} disagree on {', '.join(different)}. "
                "Give every node the same config and files, and set train.precision if their hardware differs."
            )
    if len(kernels := {name for _, name in everyone}) > 1:
        log.warning("The ranks use different attention kernels: %s.", ", ".join(sorted(kernels)))
