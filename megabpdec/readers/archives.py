"""The files inside tar and zip archives, in the order in which they are stored. Nothing is unpacked to disk."""

import posixpath
import tarfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from megabpdec.errors import UserError
from megabpdec.readers.streams import BUFFER, ByteStream, seekable

SYSTEM_FILES = ("Thumbs.db", "desktop.ini", "__MACOSX", "_SUCCESS", "_metadata", "_common_metadata")  # and Spark's


class Member(NamedTuple):
    name: str  # its path in the archive
    size: int
    file: IO[bytes]  # can be read only until the next member is taken


def is_hidden(name: str) -> bool:
    """Whether a file or folder of this name is left out of the folder or archive that holds it."""
    return (name.startswith(".") and name != "..") or name in SYSTEM_FILES


def members(archive: ByteStream) -> Iterator[Member]:
    """Links are left out, since they repeat another member or point outside the archive."""
    for member in _tar_members(archive) if archive.kind == "tar" else _zip_members(archive):
        path = posixpath.normpath(member.name.replace("\\", "/"))
        if not any(map(is_hidden, path.split("/"))):
            yield member._replace(name=path)


class _CheckedHeader(tarfile.TarInfo):
    """`tarfile` passes over a damaged header in silence."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from None


def _tar_members(archive: Any) -> Iterator[Member]:
    # `ignore_zeros` reads on past an end marker, as archives that were joined with `cat` need.
    tar: Any
    with tarfile.open(fileobj=archive, mode="r|", bufsize=BUFFER, tarinfo=_CheckedHeader, ignore_zeros=True) as tar:
        end = 0
        for header in iter(tar.next, None):
            tar.members.clear()  # or memory would grow with their number
            end = tar.offset
            if header.isfile():
                yield Member(header.name, header.size, tar.extractfile(header))
        if tar.offset == end:
            raise tarfile.ReadError("it has no end marker")


def _zip_members(archive: ByteStream) -> Iterator[Member]:
    with seekable(archive) as file, zipfile.ZipFile(file) as zip_file:
        for entry in sorted(zip_file.infolist(), key=lambda entry: entry.header_offset):
            is_link = entry.external_attr >> 28 == 0o12
            if entry.filename.endswith(("/", "\\")) or is_link:
                continue
            try:
                member = zip_file.open(entry)
            except RuntimeError:
                problem = "needs a password, or a method of compression that Python lacks"
                raise UserError(f"{archive.name} {problem}. Unpack it first.") from None
            with member:
                yield Member(entry.filename, entry.file_size, member)
