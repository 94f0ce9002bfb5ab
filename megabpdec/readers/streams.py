"""What a stream of bytes holds, by its first bytes: a compressed stream is unpacked, and a foreign one is refused."""

import io
import lzma
import re
import sys
import tarfile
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
FOREIGN = {
    rb"7z\xbc\xaf\x27\x1c": ("a 7z archive", UNPACK),
    rb"Rar!\x1a\x07": ("a RAR archive", UNPACK),
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18": ("compressed with LZ4", UNPACK),
    rb"\x5d\0\0": ("compressed with the old LZMA format", UNPACK),
    rb"LZIP\x01": ("compressed with lzip", UNPACK),
    rb"\x1f\x9d": ("compressed with Unix compress", UNPACK),
    rb"\xff\x06\0\0sNaPpY": ("compressed with Snappy", UNPACK),
    rb"%PDF-\d\.\d\s*[\r\n%]": ("a PDF document", CONVERT),
    rb"\xd0\xcf\x11\xe0": ("a Word or Excel file", CONVERT),
    rb"SQLite format 3\0": ("an SQLite database", CONVERT),
    rb"\x80[\x02-\x05]": ("a Python pickle", CONVERT),
    rb"\x93NUMPY": ("a NumPy array", CONVERT),
    rb"\x89HDF": ("an HDF5 file", CONVERT),
    rb"Obj\x01": ("an Avro file", CONVERT),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{0,16}\0|II\*\0|MM\0\*|RIFF....WEBP": ("an image", "Leave it out"),
    rb"MMIDIDX\0": ("the index of a tokenized dataset", "Give the text that it was made from"),
    rb"version https://git-lfs\S+\s+oid ": ("a Git LFS pointer, not the file itself", "Run `git lfs pull`"),
}
SIGNATURES = {kind: re.compile(pattern, re.DOTALL) for kind, pattern in (COMPRESSIONS | CONTAINERS).items()}
ANY_FOREIGN = re.compile(b"|".join(FOREIGN), re.DOTALL)


class ByteStream(io.RawIOBase):
    """A decompressed stream, whose first bytes are known before it is read."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.file, self.name = file, name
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
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def open_bytes(file: IO[bytes], name: str) -> Iterator[ByteStream]:
    """Decompress in this process, so that the position in `file` depends only on how much has been read."""
    try:
        stream = ByteStream(file, name)
        for _ in range(MAX_LAYERS):
            if stream.kind in COMPRESSIONS:
                stream = ByteStream(xopen(stream, "rb", threads=0, format=stream.kind), name)  # type: ignore[call-overload]
        if ANY_FOREIGN.match(stream.opening):
            what, advice = next(FOREIGN[start] for start in FOREIGN if re.match(start, stream.opening, re.DOTALL))
            raise UserError(f"{name} is {what}, which can't be read. {advice}.")
        yield stream
    except Exception as error:
        if _is_damage(error):
            raise UserError(f"{name} is truncated or damaged ({error}). Copy it again.") from None
        raise


def _is_damage(error: Exception) -> bool:
    known = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError, zipfile.BadZipFile)
    return isinstance(error, known) or type(error).__module__.startswith(("isal", "igzip", "zlib_ng"))  # xopen's gzips
