import bz2
import csv
import gzip
import io
import json
import lzma
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megabpdec.errors import UserError
from megabpdec.preprocess import formats, plain_text
from megabpdec.readers import json_values, text_stream
from megabpdec.readers.streams import ByteStream, zstd

TEXTS = ["Café, naïve; €5.", '"An unclosed quote opens this', "The last one"]


def table(separator, header=("id", "text")):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return file.getvalue()


OBJECTS = [{"id": 1, "text": text} for text in TEXTS]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in OBJECTS)
CLEAN = {
    "in.txt": "\n".join(TEXTS) + "\n",
    "in.jsonl": JSON_LINES,
    "in.json": json.dumps(OBJECTS, indent=2, ensure_ascii=False),
    "in.csv": table(","),
    "in.tsv": "text\tid\n" + "".join(f"{text}\t1\n" for text in TEXTS),
}
SAVED_AS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "capital key": lambda text: text.replace("text", "Text").encode(),
}
COMPRESS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd.compress}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them(name, saved_as, read):
    Path(name).write_bytes(SAVED_AS[saved_as](CLEAN[name]))
    assert read(name) == TEXTS
    assert not read.warnings


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32-be"])
@pytest.mark.parametrize("name", CLEAN)
def test_other_encodings_must_be_named(name, encoding, read):
    Path(name).write_bytes(CLEAN[name].encode(encoding))
    with pytest.raises(UserError, match=rf"{name} line \d: .*--encoding"):
        read(name)
    assert read(name, encoding=encoding) == TEXTS
    assert not read.warnings


@pytest.mark.parametrize("encoding", ["latin-1", "cp437", "shift_jis", "euc-kr", "gb2312", "mac_roman", "utf-7"])
def test_an_encodings_name_means_what_it_does_in_python(encoding, read):
    text = "a\x80\x93é〜東한b".encode(encoding, "ignore").decode(encoding)
    Path("in.txt").write_bytes(text.encode(encoding))
    assert read("in.txt", encoding=encoding) == [text]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", table(";")),
        ("in.csv", table("\t")),
        ("in.csv", table("|", header=("id", " TEXT "))),
        ("in.csv", "My corpus, 2024\n,\n" + table(",")),
        ("in.tsv", table("\t").replace("id\ttext", '"id"\t"text"')),
        ("in.csv", table(",").replace("id,", "id, ").replace("2,", "  \n2, ")),
        ("in.jsonl", CLEAN["in.json"]),
        ("in.json", JSON_LINES),
        ("in.json", json.dumps(TEXTS)),
        ("in.json", "\n".join(json.dumps(record, indent=1) for record in OBJECTS)),
        ("in.jsonl", JSON_LINES.replace("\n", "\n\ufeff")),
        ("wiki_00", JSON_LINES),
        ("piped", json.dumps(TEXTS)),
        ("piped", json.dumps(TEXTS, indent=1)),
        ("in.txt", CLEAN["in.json"]),
        ("in.json", "".join(map(json.dumps, OBJECTS))),
        ("in.json", JSON_LINES.replace(", ", ",\n", 1)),
        ("in.json", json.dumps([record | {"score": float("nan"), "hash": 2**70} for record in OBJECTS])),
        ("in.csv", "sep=^\n" + table("^")),
        ("in.csv", table(",", header=("An id,\nwrapped", "text"))),
        ("in.csv", table(",").replace("2,", "\ufeffid,text\n2,")),
        ("in.csv", table(",").replace("\n", ",,\n", 2)),
        ("in.tsv", table("\t")),
    ],
)
def test_other_layouts(name, content, read):
    Path(name).write_text(content, encoding="utf-8")
    assert read(name) == TEXTS


@pytest.mark.parametrize(("name", "line"), [("in.jsonl", "{"), ("in.jsonl", "{}{}"), ("in.json", '{"text": "a",')])
def test_a_bad_first_line_does_not_hide_json_lines(name, line, read):
    Path(name).write_text(f"{line}\n{JSON_LINES}", encoding="utf-8")
    assert read(name, skip_bad=True) == TEXTS
    assert read.skipped == {"invalid JSON": 1}


def test_a_bad_row_does_not_make_quotes_join_other_rows(read):
    Path("in.tsv").write_text('id\ttext\n1\t"He said\n2\tgoodbye"\n3\ta\tb\n')
    assert read("in.tsv", skip_bad=True) == ['"He said', 'goodbye"']


def test_quotes_in_tsv(read, monkeypatch):
    Path("in.tsv").write_text('id\ttext\n1\t"a, b"\n')
    assert read("in.tsv") == ['"a, b"']
    assert "in.tsv line 2: the quotes in" in read.warnings
    assert read("in.tsv", format="csv") == ["a, b"]

    Path("in.tsv").write_text('id\ttext\n1\tplain text\n2\t"say ""hi"""\n3\t"two\nlines"\n')
    for lookahead in (1000, 30):  # which ends inside the last cell
        monkeypatch.setattr(formats, "QUOTES_LOOKAHEAD", lookahead)
        assert read("in.tsv") == ["plain text", 'say "hi"', "two\nlines"]
    assert read("in.tsv", format="tsv", skip_bad=True)[1] == '"say ""hi"""'
    monkeypatch.setattr(formats, "QUOTES_LOOKAHEAD", 5)
    with pytest.raises(UserError, match=r"line 3: the text is quoted as in CSV\. Use --format csv"):
        read("in.tsv")


@pytest.mark.parametrize(
    ("name", "content", "options", "warning"),
    [
        ("in.txt", "a\n", {"key": "body"}, "--json-key body had no effect, because the input was read as plain text"),
        ("in.jsonl", '"a"\n', {"documents": "file"}, "--documents file had no effect"),
        ("in.txt", "a\nb\n\n", {"documents": "block"}, "--documents block found no blank line"),
        ("in.txt", "café\n", {"encoding": "cp1252"}, "in.txt looks like UTF-8"),
        ("in.csv", "body,kind\na,text\nb,code\n", {}, "in.csv line 2 is taken for the header"),
    ],
)
def test_warnings(name, content, options, warning, read):
    Path(name).write_text(content, encoding="utf-8")
    read(name, **options)
    assert warning in read.warnings


def test_options_that_serve_some_of_the_files_get_no_warning(read):
    for name, content in {"a.txt": "a\n\nb\n", "b.txt": "c\n", "c.csv": "body\nd\n"}.items():
        Path(name).write_text(content)
    assert read(".", key="body", documents="block") == list("abcd")
    assert not read.warnings


def test_half_a_surrogate_pair_in_an_array_is_a_bad_record(read):
    Path("in.json").write_text(r'["a\ud83d", "\ud83d\u0041", "\ud83d\ude00"]')
    assert read("in.json", skip_bad=True) == ["😀"]
    assert read.skipped == {"invalid encoding": 2}


@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_files_are_read_through_every_member_or_refused_if_cut(suffix, preprocess, read_back):
    data = COMPRESS[suffix](JSON_LINES.encode("utf-8-sig"))
    Path(f"in.jsonl{suffix}").write_bytes(data + data)
    preprocess(f"in.jsonl{suffix}")
    assert read_back() == TEXTS + TEXTS
    Path(f"cut.jsonl{suffix}").write_bytes(data[:-12])
    with pytest.raises(UserError, match=f"cut.jsonl{suffix} is truncated"):
        preprocess(f"cut.jsonl{suffix}", "--skip-bad", output="cut")


def test_parquet(preprocess, read_back, monkeypatch):
    columns = {"Text": [*TEXTS, None], "parts": [["a", "b"], [], ["c"], None]}
    pq.write_table(pa.table(columns), "in.parquet", row_group_size=2)
    assert preprocess("in.parquet")["skipped"] == {"null": 1}
    assert read_back() == TEXTS
    assert preprocess("in.parquet", "--column", "parts", "--overwrite")["documents"] == 2
    assert read_back() == ["a", "b", "c"]

    with pytest.raises(UserError, match="no 'body'; found: 'Text', 'parts'"):
        preprocess("in.parquet", "--column", "body", output="other")
    Path("cut.parquet").write_bytes(Path("in.parquet").read_bytes()[:-20])
    with pytest.raises(UserError, match="not a whole Parquet file"):
        preprocess("cut.parquet", output="other")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UserError, match="needs pyarrow"):
        preprocess("in.parquet", output="other")


@pytest.mark.parametrize(
    ("options", "said", "expected"),
    [
        ([], "line (assumed; see --documents)", ["a", "b", "c"]),
        (["--documents", "block"], "block", ["a\nb", "c"]),
        (["--documents", "file"], "file", ["a\nb\n \n\nc"]),
    ],
)
def test_documents_in_plain_text(options, said, expected, preprocess, read_back):
    Path("in.txt").write_text("a\nb\n \n\nc\n")
    assert preprocess("in.txt", *options)["read_as"] == [f"plain text, a document per {said}"]
    assert read_back() == expected


def test_folders_and_globs(preprocess, read_back):
    for name in ("x/b.txt", "x/a/c.txt", "x/.hidden", "y[1].txt", "z2.txt", "z1.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    for _ in range(2):  # the second time, the folder also holds the output
        preprocess("z*.txt", "x", "y[1].txt", "--overwrite", output="x/out")
        assert read_back("x/out") == ["z1.txt", "z2.txt", "x/a/c.txt", "x/b.txt", "y[1].txt"]
    with pytest.raises(UserError, match=r"w\*.txt doesn't exist"):
        preprocess("x", "w*.txt")


@pytest.mark.parametrize(
    ("line", "reason", "message"),
    [
        (b'{"text": "cut of', "invalid JSON", "not one whole JSON value"),
        (b"[" * 100_000, "invalid JSON", "recursion"),
        (b'{"text": "caf\xe9"}', "invalid encoding", "not valid UTF-8"),
        (b'{"text": "\\ud83d"}', "invalid encoding", "surrogate"),
        (b'{"title": "t", "body": "b"}', "missing key", "no 'text'; found: 'title', 'body'"),
        (b'{"text": 5}', "not text", "not 5"),
        (b'{"text": ["a", {}]}', "not text", "not {}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_stops_the_job_or_is_counted(line, reason, message, preprocess, read_back):
    Path("in.jsonl").write_bytes(b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}\n')
    with pytest.raises(UserError, match=f"in.jsonl line 3: .*{message}.*--skip-bad"):
        preprocess("in.jsonl", workers=2)
    assert [path.name for path in Path().iterdir()] == ["in.jsonl"]
    assert preprocess("in.jsonl", "--skip-bad")["skipped"] == {reason: 1}
    assert read_back() == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: the row has 3 fields"),
        ("in.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: invalid CSV"),
        ("in.csv", "id;body\n1;a\n", "line 1: there is no 'text'; found: 'id', 'body'"),
        ("in.csv", "text,text\na,b\n", "line 1: several columns"),
        ("in.json", '[\n"a",\n"b"\n', "line 4: invalid or cut-off JSON"),
        ("in.json", '[\n"a",\n{"text": oops}]', "line 3: invalid or cut-off JSON"),
        ("in.json", '[\n"a",\n{"body": "b"}]', "line 3: there is no 'text'"),
        ("in.json", '["a", "b"]\n["c"]\n', "line 2: more follows the array"),
        ("in.txt", "\n \n", "holds no text"),
    ],
)
def test_messages_name_the_line(name, content, message, preprocess):
    Path(name).write_text(content)
    with pytest.raises(UserError, match=message):
        preprocess(name)


@pytest.fixture
def short_records(monkeypatch):
    monkeypatch.setattr(text_stream, "BUFFER", 16)
    for module in (text_stream, json_values, plain_text):
        monkeypatch.setattr(module, "MAX_RECORD", 100)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("in.txt", "a\n@\n", []),
        ("in.txt", "\n" + "x\n" * 60, ["--documents", "block"]),
        ("in.jsonl", '"a"\n"@"\n', []),
        ("in.json", '["a",\n"@"]', []),
        ("in.csv", "text\n@\n", []),
    ],
)
def test_a_record_over_the_limit_is_refused(name, content, options, preprocess, short_records):
    Path(name).write_text(content.replace("@", "x" * 1000))
    with pytest.raises(UserError, match="line 2: the record is over the limit of 100 characters"):
        preprocess(name, *options)


def test_a_long_line_is_skipped_whole(preprocess, read_back, short_records):
    Path("in.txt").write_text("a\n" + "x" * 1000 + "\nb\n")
    assert preprocess("in.txt", "--skip-bad")["skipped"] == {"too long": 1}
    assert read_back() == ["a", "b"]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(JSON_VALUES), st.integers(1, 9))
def test_a_json_array_reads_the_same_wherever_its_buffers_end(values, buffer):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_stream, "BUFFER", buffer)
        stream = ByteStream(io.BytesIO(json.dumps(values, indent=1, ensure_ascii=False).encode()), "in.json")
        found = json_values.json_values(text_stream.TextStream(stream, "utf-8", "--encoding "))
        assert [record.content for record in found] == values
