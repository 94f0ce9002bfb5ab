"""`--max-lost`: when lost text stops `preprocess`. Chunks come in the input's order, for any number of workers."""

import logging
from dataclasses import dataclass, field
from typing import Any, Self

from megabpdec.preprocess.coverage import WARN_LOST, LostText

log = logging.getLogger(__name__)

# So many lost characters stop the job before a file's end. Fewer may be one foreign document at its start.
MIN_LOST_TO_STOP_EARLY = 1_000_000
MIN_LOST_IN_A_PART = 500  # characters of one file or shard. Fewer may be a quotation


@dataclass
class LossLimit:
    """Applies the limit to each file, and to all the text."""

    max_lost: float
    total: LostText = field(default_factory=LostText)
    in_file: LostText = field(default_factory=LostText)
    file: str = ""
    has_warned: bool = False

    def add(self, file: str, measured: LostText) -> None:
        if file != self.file:
            self.end_file()
            self.file = file
        self.in_file.add(measured)
        self.total.add(measured)
        self._check(self.in_file, f"{file} so far", MIN_LOST_TO_STOP_EARLY)
        self._check(self.total, "the text so far", MIN_LOST_TO_STOP_EARLY)

    def end_file(self) -> None:
        self._check(self.in_file, self.file, MIN_LOST_IN_A_PART)
        if self.in_file.share > self.max_lost and not self.has_warned:
            log.warning("%s", self.in_file.describe(self.file))
            self.has_warned = True
        self.in_file = LostText()

    def finish(self, is_shard: bool) -> None:
        where = self.file if self.in_file == self.total else "the text"
        self._check(self.in_file, self.file, MIN_LOST_IN_A_PART)
        self._check(self.total, where, MIN_LOST_IN_A_PART if is_shard else 0)
        self.end_file()
        if self.total.share > WARN_LOST:
            log.warning("%s", self.total.describe(where))

    def _check(self, measured: LostText, where: str, min_lost: int) -> None:
        if measured.share > self.max_lost and measured.lost >= min_lost:
            raise measured.error(where)

    def to_json(self) -> dict[str, Any]:
        return {"total": self.total.to_json(), "in_file": self.in_file.to_json(), "file": self.file}

    @classmethod
    def from_json(cls, saved: dict[str, Any], max_lost: float) -> Self:
        return cls(max_lost, LostText.from_json(saved["total"]), LostText.from_json(saved["in_file"]), saved["file"])
