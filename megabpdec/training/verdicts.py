"""What the watchdog says when it ends a job: which rank is to blame, and where it was."""

import re
from collections import defaultdict
from typing import NamedTuple

from megabpdec.config.schema.run import RunConfig
from megabpdec.training.heartbeat import Beat, Identity

MOST_FRAMES = 30
MOST_NAMED = 8
# In a collective, or in a launch that a GPU has no room for because it waits in one.
WAITING_IN = ("/torch/distributed/", "/torch/cuda/", "/deepspeed/", "/megabpdec/parallel/", "/triton/backends/")
# Errors that another node might not have. A bug, or a model that is too large, would follow the job anywhere.
HARDWARE = re.compile(
    "ECC error|NVLink error|unspecified launch failure|busy or unavailable|CUDA error: unknown error|Input/output error"
)
RESUME = "Run the same command to resume from the last checkpoint."

Beats = dict[int, Beat]


class Verdict(NamedTuple):
    message: str | None  # None if rank 0 has already spoken
    kill: list[int]
    suspects: tuple[int, ...] = ()  # ranks whose node may be at fault


def dead(culprits: list[int], beats: Beats, ranks: list[Identity]) -> Verdict:
    advice = "If nothing above says why, it was killed, perhaps for lack of memory: see the system's log."
    message = _blame(culprits, beats, ranks, f"died. {advice} {RESUME} It was last seen at")
    return Verdict(message, culprits, tuple(culprits))


def unreachable(culprits: list[int], ranks: list[Identity], me: int, error: str) -> Verdict:
    message = (
        f"Rank {ranks[culprits[0]]}{_and_others(culprits)} can't be reached from {ranks[me].host} ({error}): "
        f"the network between them is down, or that machine is. {RESUME}"
    )
    return Verdict(message, [], tuple(culprits))


def frozen(culprits: list[int], beats: Beats, ranks: list[Identity], config: RunConfig) -> Verdict:
    what = f"is frozen: it gave no sign of life within run.timeout_minutes={config.timeout_minutes:g}."
    return Verdict(_blame(culprits, beats, ranks, f"{what} {RESUME} It was last seen at"), culprits, tuple(culprits))


def failed(culprits: list[int], beats: Beats, ranks: list[Identity]) -> Verdict:
    message = f"Rank {ranks[culprits[0]]}{_and_others(culprits)} failed: {beats[culprits[0]].failure}"
    return Verdict(message, [], tuple(rank for rank in culprits if HARDWARE.search(str(beats[rank].failure))))


def stuck(beats: Beats, ranks: list[Identity], config: RunConfig) -> Verdict:
    """Every rank stands still once one does. Suspect those that aren't waiting for others, and then the fewest."""
    places: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank, beat in beats.items():
        places[tuple(beat.stack)].append(rank)
    suspects, *others = (places[stack] for stack in sorted(places, key=lambda s: (_is_waiting(s), len(places[s]))))
    setting = str(beats[suspects[0]].stalled)
    what = f"is stuck: the job made no progress within run.{setting}={getattr(config, setting):g}."
    lines = [_blame(suspects, beats, ranks, f"{what} If it is only slow, raise that setting. {RESUME} It is at")]
    lines += [f"Waiting at {beats[group[0]].stack[-1]}: rank {_listed(group)}" for group in others[:MOST_NAMED]]
    if not others and len(suspects) > 1:
        lines.append("All ranks are at the same place, so suspect the network, a device or a shared disk.")
    return Verdict("\n".join(lines), [], tuple(suspects) if others else ())


def _is_waiting(stack: tuple[str, ...]) -> bool:
    return any(library in stack[-1] for library in WAITING_IN)


def _blame(culprits: list[int], beats: Beats, ranks: list[Identity], what: str) -> str:
    stack = beats[culprits[0]].stack[-MOST_FRAMES:] or ["start-up"]
    return "\n  ".join([f"Rank {ranks[culprits[0]]}{_and_others(culprits)} {what}:", *stack])


def _and_others(culprits: list[int]) -> str:
    return f", like rank {_listed(culprits[1:])}," if culprits[1:] else ""


def _listed(ranks: list[int]) -> str:
    more = len(ranks) - MOST_NAMED
    return ", ".join(map(str, ranks[:MOST_NAMED])) + (f" and {more} more" if more > 0 else "")
