"""Safe use of files: atomic writes, versioned JSON, and locks that keep a folder to one job."""

import hashlib
import json
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, LeaseCompromise, SoftFileLease, Timeout

from megabpdec.errors import UserError
from megabpdec.utils.text import read_text

log = logging.getLogger(__name__)


def sync(path: Path) -> None:
    """Force a file, or a folder's list of entries, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(temporary: Path, final: Path) -> None:
    """Rename a finished file or folder into place, so that it survives a power cut."""
    for path in [*temporary.rglob("*"), temporary]:
        sync(path)
    temporary.replace(final)
    sync(final.parent)


@contextmanager
def atomic(final: Path) -> Iterator[Path]:
    """Yield a path for a file or folder that becomes `final` if the block succeeds."""
    final = final.resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    temporary = final.with_name(f".{final.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary
        publish(temporary, final)
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary)
        temporary.unlink(missing_ok=True)


def require_vacant(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is never overwritten. Choose another --output, or remove it.")


def read_json_value(path: Path) -> Any:
    """The one value in a small file, such as a config. Data files are read by `megabpdec.readers`."""
    try:
        return json.loads(read_text(path))
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path} is not valid JSON ({error}).") from None


def read_json(path: Path) -> dict[str, Any]:
    value = read_json_value(path)
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def require_replaceable(path: Path, opening: str, otherwise: str) -> None:
    """Refuse to replace `path`, unless it is an empty file or starts with `opening`, as our own output does."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(opening)) in (opening.encode(), b""):
                return
    if path.exists():
        raise UserError(f"{path} exists, and {otherwise}. Choose another --output, or remove it.")


def make_readable(path: Path) -> None:
    """Give a file its folder's permissions. safetensors makes its files private, whatever the umask."""
    path.chmod(path.parent.stat().st_mode & 0o666)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """Our folder in the user's cache. Unlike `Path.expanduser`, this doesn't fail without a home folder."""
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "megabpdec")  # noqa: PTH111


class VersionedJson(NamedTuple):
    """A kind of JSON file that later releases must still read. docs/formats.md lists them all."""

    kind: str
    version: int
    migrations: tuple[Callable[[dict[str, Any]], dict[str, Any]], ...] = ()  # from version 1 to 2, from 2 to 3, ...

    @property
    def name(self) -> str:
        return f"megabpdec-{self.kind}"

    def stamp(self, content: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "version": self.version, **content}

    def write(self, path: Path, content: Mapping[str, Any]) -> None:
        with atomic(path) as temporary:
            write_json(temporary, self.stamp(content))

    def read(self, path: Path) -> dict[str, Any]:
        """The file's content, migrated to the current version, without `format` and `version`."""
        content = read_json(path)
        if content.pop("format", None) != self.name:
            raise UserError(f"{path} is not a {self.name} file. Restore it, or remove it.")
        if (version := content.pop("version", None)) not in range(1, self.version + 1):
            raise UserError(f"{path} has format version {version}. Upgrade megabpdec to read it.")
        for migrate in self.migrations[int(version) - 1 :]:
            content = migrate(content)
        return content


LEASE_SECONDS = 20  # every release must use the same, or the library refuses to compare their leases


def take_lock(path: Path, if_busy: str, seconds: float = 0) -> ExitStack:
    """Lock `path` until the result is closed. If another job holds it for `seconds`, raise the error `if_busy`.

    `flock` answers at once, but some file systems lack it, and Lustre's `localflock` and NFS's `nolock` keep it to
    one machine without saying so. So the holder also renews a lease in a second file, which expires if the job dies.
    """
    flock = FileLock(path, timeout=seconds, thread_local=False, preserve_lock_file=True)
    lease = SoftFileLease(
        f"{path}.lease",
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=LEASE_SECONDS / 10,
        on_compromise=_quit,
        thread_local=False,
    )
    with ExitStack() as held:
        try:
            try:
                held.enter_context(flock)
            except OSError as error:
                if isinstance(error, Timeout):  # any other error means that this file system has no `flock`
                    raise
            held.enter_context(lease.acquire(timeout=1.1 * LEASE_SECONDS, poll_interval=0.2))
        except Timeout:
            raise UserError(if_busy) from None
        return held.pop_all()


def _quit(lost: LeaseCompromise) -> None:
    """End the process at once if another job has taken the lease, since any further write could corrupt its files."""
    if lost.reason == "owner-changed":
        folder = Path(lost.lock_file).parent
        log.error("Another job took over %s while this one was suspended, so this one ends.", folder)
        os._exit(1)
