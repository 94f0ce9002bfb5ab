"""A report as text, in Markdown tables."""

from collections.abc import Iterator
from typing import Any

from megabpdec.bench.results import FAILED, Row
from megabpdec.utils.logging import fact_lines, table_lines


def report_lines(report: dict[str, Any]) -> Iterator[str]:
    facts = report["machine"] | report.get("settings", {})
    yield from fact_lines({_words(name): _cell(value) for name, value in facts.items()})
    for title, rows in report["results"].items():
        yield f"\n{title}"
        yield from _table(rows)
        for row in rows:
            if "cause" in row:
                label = ", ".join(_cell(row[key]) for key in list(row)[: list(row).index("status")])
                yield f"{label or title}: {row['cause']}"
    failed = [title for title, rows in report["results"].items() if any(row["status"] == FAILED for row in rows)]
    yield f"\nFAILED: {', '.join(failed)}." if failed else "\nNothing of ours failed."


def _table(rows: list[Row]) -> list[str]:
    """What is too long for a cell is left to the JSON, and the status is left out while it has nothing to say."""
    unshown = {"cause", "curves", "command"} | ({"status"} if all(row["status"] == "ok" for row in rows) else set())
    keys = dict.fromkeys(key for row in rows for key in row if key not in unshown)
    return table_lines(list(map(_words, keys)), [[_cell(row.get(key, "")) for key in keys] for row in rows])


def _words(key: str) -> str:
    return key.replace("_per_", "/").replace("_", " ")


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value)) or "none"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "none" if value is None else f"{value:,}" if type(value) is int else str(value)
