"""Files and folders that appear whole or not at all."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megabpdec.errors import UserError


def sync(path: Path) -> None:
    """Force a file, or a folder's list of entries, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, final: Path) -> None:
    """Rename a finished file or folder into place, so that it survives a power cut."""
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    draft.replace(final)
    sync(final.parent)


@contextmanager
def atomic(final: Path) -> Iterator[Path]:
    """Yield a path for a file or folder that becomes `final` if the block succeeds."""
    final = final.resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    draft = final.with_name(f".{final.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
        publish(draft, final)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


def require_vacant(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is never overwritten. Choose another --output, or remove it.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}).") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def require_replaceable(path: Path, opening: str, otherwise: str) -> None:
    """Only a file that is empty, or that opens as we would write it."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(opening)) in (opening.encode(), b""):
                return
    if path.exists():
        raise UserError(f"{path} exists, and {otherwise}. Choose another --output, or remove it.")


def make_readable(path: Path) -> None:
    """As its folder is. safetensors makes its files private, whatever the umask."""
    path.chmod(path.parent.stat().st_mode & 0o666)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """The user's, for what can be made again. Unlike `Path.expanduser`, this doesn't fail without a home."""
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "megabpdec")  # noqa: PTH111
