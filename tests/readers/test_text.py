import codecs
import io
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import megabpdec
from megabpdec.errors import UserError
from megabpdec.readers import text_stream
from megabpdec.readers.streams import ByteStream
from megabpdec.utils.files import read_json
from megabpdec.utils.text import read_text

MARKS = {
    "utf-8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
}


@pytest.mark.parametrize("encoding", MARKS)
def test_a_small_file_follows_its_byte_order_mark(encoding, tmp_path):
    path = tmp_path / "config.json"
    path.write_bytes(MARKS[encoding] + '{\r\n"é": "😀"}\r'.encode(encoding))
    assert read_text(path) == '{\n"é": "😀"}\n'
    assert read_json(path) == {"é": "😀"}


def test_a_small_file_that_is_not_utf8(tmp_path):
    path = tmp_path / "vocab.txt"
    path.write_bytes(b"a\ncaf\xe9\n")
    with pytest.raises(UserError, match=r"vocab\.txt line 2 is not UTF-8"):
        read_text(path)
    assert read_text(path, lenient=True) == "a\ncaf\ufffd\n"


@given(st.text("a é😀\r\n\x0b\x85\u2028"), st.sampled_from(list(MARKS)), st.integers(4, 12))
def test_lines_are_those_of_pythons_open_wherever_the_blocks_end(text, encoding, buffer):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_stream, "BUFFER", buffer)
        stream = ByteStream(io.BytesIO(MARKS[encoding] + text.encode(encoding)), "in.txt")
        lines = [record.content for record in text_stream.TextStream(stream, "cp1252", "").records()]
    assert lines == [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]


def test_text_is_decoded_and_decompressed_in_one_place():
    root = Path(megabpdec.__file__).parent
    plumbing = re.compile(r"utf-8-sig|iter_decode|TextIOWrapper|xopen\(|(gzip|bz2|lzma|zstd)\.open|raw_decode")
    found = {
        str(path.relative_to(root)) for path in root.rglob("*.py") if plumbing.search(path.read_text(encoding="utf-8"))
    }
    assert found == {"utils/text.py", "readers/streams.py", "readers/json_values.py"}
