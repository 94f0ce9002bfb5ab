"""What becomes of the examples that can't be used. Bad ones stop the job, all in one message, unless it skips them."""

import logging
from collections.abc import Iterable, Sequence

from megabpdec.errors import UserError
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks.base import Splits, TaskExample

log = logging.getLogger(__name__)

MAX_LISTED = 20  # bad examples of each file


def usable(examples: Iterable[TaskExample]) -> list[TaskExample]:
    return [example for example in examples if example.is_usable]


def labelled(examples: Iterable[TaskExample]) -> list[TaskExample]:
    """The examples that can be trained on or scored."""
    return [example for example in examples if example.is_usable and example.label is not None]


def check_bad_examples(splits: Splits, data: DataSettings) -> dict[str, int]:
    """Refuses or reports the bad examples of all the files. Returns their number in each split that has some."""
    bad = {split: [example for example in examples if example.problem] for split, examples in splits.items()}
    counts = {split: len(examples) for split, examples in bad.items() if examples}
    total = sum(counts.values())
    if not total:
        if data.skip_bad:
            log.info("data.skip_bad had no effect: no example is bad.")
        return {}

    shares = ", ".join(f"{count:,} of {len(splits[split]):,} in {split}" for split, count in counts.items())
    summary = f"{total:,} bad example{'s' if total > 1 else ''} ({shares})"
    listing = "\n".join(f"  {line}" for split in counts for line in _describe(bad[split], split))
    if any(not usable(splits[split]) for split in counts):
        raise UserError(f"Found {summary}:\n{listing}\nCorrect them: data.skip_bad=true would leave a file empty.")
    if not data.skip_bad:
        raise UserError(f"Found {summary}:\n{listing}\nCorrect them, or set data.skip_bad=true to skip and count them.")
    log.warning(f"Skipped {summary}:\n{listing}")
    return counts


def _describe(bad: Sequence[TaskExample], split: str) -> list[str]:
    lines = [f"{example.location}: {example.problem}." for example in bad[:MAX_LISTED]]
    if len(bad) > MAX_LISTED:
        lines.append(f"... and {len(bad) - MAX_LISTED:,} more in {split}.")
    return lines


def warn_of(locations: Sequence[str], finding: str) -> None:
    """One warning for all the examples, if there are any, that share a finding which doesn't stop the job."""
    if locations:
        log.warning(f"{finding}: {len(locations):,}, the first at {locations[0]}.")
