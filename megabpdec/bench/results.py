"""Results are flat rows. A failure is a row too, so that it costs no other result."""

import logging
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megabpdec.errors import UserError
from megabpdec.utils.files import VersionedJson, atomic, write_json

log = logging.getLogger(__name__)

Row = dict[str, Any]

VERSION = 1
FAILED, UNAVAILABLE, SKIPPED = "failed", "unavailable", "skipped"  # ours went wrong; a peer did; it doesn't apply
LONGEST_CAUSE = 600


class Skip(Exception):
    """This doesn't apply here."""


class CheckFailed(Exception):
    """The message says all, so no traceback is shown."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise CheckFailed(message)


def failure(error: Exception, is_ours: bool = True) -> Row:
    cause = " ".join(str(error).split())[:LONGEST_CAUSE]
    if isinstance(error, Skip):
        return {"status": SKIPPED, "cause": cause}
    if not isinstance(error, UserError | CheckFailed):
        log.error("%s", "".join(traceback.format_exception(error)))
        cause = f"{type(error).__name__}: {cause}"
    return {"status": FAILED if is_ours else UNAVAILABLE, "cause": cause}


def attempt(measure: Callable[[], Row], is_ours: bool = True) -> Row:
    try:
        return {"status": "ok", **measure()}
    except Exception as error:
        return failure(error, is_ours)


def new_report(kind: str, **facts: Any) -> dict[str, Any]:
    return VersionedJson(kind, VERSION).stamp({"ok": True, **facts, "results": {}})


def add_results(report: dict[str, Any], title: str, rows: list[Row], output: Path | None = None) -> None:
    report["results"][title] = rows
    report["ok"] &= all(row["status"] != FAILED for row in rows)
    save(report, output)


def save(report: dict[str, Any], output: Path | None) -> None:
    if output:
        with atomic(output) as draft:
            write_json(draft, report)
