"""What a stream of bytes holds, by its first bytes: a compressed stream is unpacked, and a foreign one is refused."""

import errno
import io
import lzma
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from xopen import xopen

from megabpdec.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BUFFER = 1 << 16  # not left to the file system, because all shards' tasks must see the same file positions
MAX_LAYERS = 8  # of compression, or of archives within archives

# Each signature is long enough, or has a control character, so that no text starts with it.
COMPRESSIONS = {
    "gz": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\0",
    "zst": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame
}
CONTAINERS = {
    "tar": rb".{257}ustar(\0|  \0)",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "parquet": rb"PAR1\x15",
    "arrow": rb"ARROW1\0\0|\xff\xff\xff\xff..[\0-\x0f]\0",
}
UNPACK, CONVERT = "Unpack it first", "Save its text as plain text, JSON Lines or CSV"
ZIP_ENTRY = rb"PK\x03\x04.{26}"  # the name of the first file follows
# The usual mistakes, and files that could pass for text. `TextStream` refuses any other binary file.
FOREIGN = {
    rb"7z\xbc\xaf\x27\x1c": ("a 7z archive", UNPACK),
    rb"Rar!\x1a\x07": ("a RAR archive", UNPACK),
    rb"!<arch>\n|07070[127][0-9A-Fa-f]{70}": ("an ar or cpio archive", UNPACK),
    rb"\x04\x22\x4d\x18": ("compressed with LZ4", UNPACK),
    rb"%PDF-\d\.\d\s*[\r\n%]": ("a PDF document", CONVERT),
    rb"\xd0\xcf\x11\xe0": ("a Word or Excel file", CONVERT),
    ZIP_ENTRY + rb"(\[Content_Types\]|_rels/|docProps/|xl/)": ("a Word, Excel or PowerPoint file", CONVERT),
    ZIP_ENTRY + rb"mimetype": ("an EPUB or OpenDocument file", CONVERT),
    rb"SQLite format 3\0": ("an SQLite database", CONVERT),
    rb"\x80[\x02-\x05]|\([ld]p[01]\n": ("a Python pickle", CONVERT),
    rb"\x93NUMPY": ("a NumPy array", CONVERT),
    rb"ORC.{0,16}\0": ("an ORC file", CONVERT),
    rb"\x89HDF": ("an HDF5 file", CONVERT),
    rb"FEA1\0": ("in the first version of Feather", "Save it as Feather again, or as Parquet"),
    rb"Obj\x01": ("an Avro file", CONVERT),
    rb"\x89PNG|\xff\xd8\xff": ("an image", "Leave it out"),
    rb"version https://git-lfs\S+\s+oid ": ("a Git LFS pointer, not the file itself", "Run `git lfs pull`"),
}
SIGNATURES = {kind: re.compile(pattern, re.DOTALL) for kind, pattern in (COMPRESSIONS | CONTAINERS).items()}


class ByteStream(io.RawIOBase):
    """A decompressed stream, whose first bytes are known before it is read."""

    def __init__(self, file: IO[bytes], name: str, is_on_disk: bool = False) -> None:
        self.file, self.name = file, name
        self.is_on_disk = is_on_disk  # as it is read: not compressed, piped or in an archive
        self.opening = self._unread = file.read(BUFFER)
        self.kind = next((kind for kind, signature in SIGNATURES.items() if signature.match(self.opening)), None)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if not self._unread:
            return self.file.read(size)
        if 0 <= size <= len(self._unread):
            data, self._unread = self._unread[:size], self._unread[size:]
            return data
        data, self._unread = self._unread, b""
        return data + self.file.read(size - len(data) if size > 0 else -1)

    def readinto(self, buffer: Any) -> int:
        data = self.read(min(len(buffer), BUFFER))  # gzip asks for far more, which would make shards uneven
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def open_bytes(file: IO[bytes], name: str, is_on_disk: bool = False) -> Iterator[ByteStream]:
    """Decompress in this process, so that the position in `file` depends only on how much has been read."""
    try:
        layers = [ByteStream(file, name, is_on_disk)]
        while layers[-1].kind in COMPRESSIONS and len(layers) < MAX_LAYERS:
            unpacked = xopen(layers[-1], "rb", threads=0, format=layers[-1].kind)  # type: ignore[call-overload]
            layers.append(ByteStream(unpacked, name))
        for signature, (what, advice) in FOREIGN.items():
            if re.match(signature, layers[-1].opening, re.DOTALL):
                raise UserError(f"{name} is {what}, which can't be read. {advice}.")
        yield layers[-1]
        # At a damaged part of a file that has several, bz2 and xz stop without an error.
        if any(layer.read(BUFFER).strip(b"\0") for layer in layers[:-1]):
            raise EOFError("its last part can't be decompressed")
    except Exception as error:
        if _is_damage(error):
            raise UserError(f"{name} is truncated or damaged ({error}). Copy it again.") from None
        raise


def _is_damage(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (None, errno.EINVAL)  # gzip's and bz2's, or a seek to a zip's wrong offset
    known = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError, zipfile.BadZipFile)
    return isinstance(error, known) or type(error).__module__.startswith(("isal", "igzip", "zlib_ng"))  # xopen's gzips


@contextmanager
def seekable(stream: ByteStream) -> Iterator[IO[bytes]]:
    """Zip and Parquet are read from the end, so a stream that isn't a file on disk is copied to a temporary one."""
    if stream.is_on_disk:
        yield stream.file
        return
    with tempfile.TemporaryFile(buffering=BUFFER) as copy:
        shutil.copyfileobj(stream, copy)
        yield copy
