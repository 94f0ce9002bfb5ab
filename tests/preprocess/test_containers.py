"""A container is read as what it is, or refused by name. It is never taken for text, even with --skip-bad."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import random
import sqlite3
import struct
import tarfile
import tracemalloc
import zipfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from megabpdec.errors import UserError
from megabpdec.preprocess import ReadOptions, formats
from megabpdec.preprocess.corpus import Corpus, Shard
from megabpdec.preprocess.sources import find_sources
from megabpdec.readers.streams import zstd
from tests.jobs import CONTEXT

PAGES = [f"Page {number} opens.\n\nIts middle.\nPage {number} ends." for number in range(5)]
FILES = {f"{number:04}.txt": f"{page}\n".encode() for number, page in enumerate(PAGES)}


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def tar(files, format=tarfile.GNU_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, content in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return file.getvalue()


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def columnar(texts, kind="stream", batch=2):
    table, file = pa.table({"id": range(len(texts)), "text": pa.array(texts, pa.string())}), io.BytesIO()
    if kind == "parquet":
        pq.write_table(table, file, row_group_size=batch)
    else:
        with (pa.ipc.new_stream if kind == "stream" else pa.ipc.new_file)(file, table.schema) as writer:
            writer.write_table(table, batch)
    return file.getvalue()


def long_window(data):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()  # of unknown size, as from a pipe


def like_pzstd(*parts):
    return b"".join(struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame for frame in map(zstd.compress, parts))


def saved(folder, texts):
    """As `save_to_disk` writes a `Dataset` of two shards, after a later `map`."""
    state = {"_data_files": [{"filename": "z.arrow"}, {"filename": "a.arrow"}], "_split": None}
    files = {"z.arrow": columnar(texts[:2]), "a.arrow": columnar(texts[2:]), "cache-3f.arrow": columnar(texts)}
    files |= {"state.json": json.dumps(state), "dataset_info.json": "{}"}
    return {f"{folder}/{name}": content for name, content in files.items()}


def write(files, folder="."):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


LITTER = {"._0000.txt": b"\0\5\26\7", "a/.DS_Store": b"\0\0\0\1Bud1", "__MACOSX/a": b"\0\5", "Thumbs.db": b"\0\0"}
CONTAINERS = {
    "in.tar": tar(FILES),
    "subset00-1_data.xz": lzma.compress(tar(FILES)),
    "in.tgz": gzip.compress(tar(LITTER | {f"./{'é' * 120}/{name}": FILES[name] for name in FILES}, tarfile.PAX_FORMAT)),
    "nested.tar.zst": zstd.compress(tar({"part_data.xz": lzma.compress(tar(FILES))})),
    "joined.tar": tar({"a.jsonl": json_lines(PAGES[:2])}) + tar({"b.jsonl": json_lines(PAGES[2:])}),
    "mixed.tar.bz2": bz2.compress(
        tar(
            {
                "a.jsonl.gz": gzip.compress(json_lines(PAGES[:1])),
                "b.csv": f'text\n"{PAGES[1]}"\n'.encode("utf-16"),
                "c.parquet": columnar(PAGES[2:3], "parquet"),
                "d.zip": zipped({"d.json": json.dumps(PAGES[3:4])}),
                "e.txt": PAGES[4].encode(),
            }
        )
    ),
    "in.zip": zipped({"folder/": b""} | FILES | LITTER),
    "in.jsonl.zip": zipped({"in.jsonl": json_lines(PAGES)}),
    "in.csv.tar.gz": gzip.compress(tar({"in.csv.tar.gz": "\n".join(["text", *map('"{}"'.format, PAGES)]).encode()})),
    "in.csv.gzip": gzip.compress("\n".join(["text", *map('"{}"'.format, PAGES)]).encode()),
    "in.arrow": columnar(PAGES),
    "in.feather": columnar(PAGES, "file"),
    "stream": columnar(PAGES),
    "part-00000": columnar(PAGES, "parquet"),
    "in.parquet.gz": gzip.compress(columnar(PAGES, "parquet")),
    "comments.zst": long_window(json_lines(PAGES)),
    "pzstd.jsonl.zst": like_pzstd(json_lines(PAGES[:2]), json_lines(PAGES[2:])),
    "twice.jsonl.gz": gzip.compress(gzip.compress(json_lines(PAGES))),
    "unpacked-by-a-browser.jsonl.gz": json_lines(PAGES),
    "misnamed.jsonl.gz": zstd.compress(json_lines(PAGES)),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_gives_its_whole_documents(name, read):
    write({name: CONTAINERS[name]})
    assert read(name) == PAGES
    assert not read.skipped and not read.warnings


@pytest.mark.parametrize("name", ["in.tgz", "in.zip", "in.arrow", "part-00000"])
def test_a_container_from_a_pipe(name, read):
    output, into = os.pipe()
    os.write(into, CONTAINERS[name])
    os.close(into)
    assert read(f"/dev/fd/{output}") == PAGES
    os.close(output)


def test_the_command_reads_a_tar_and_a_saved_dataset(preprocess, read_back):
    write({"tar/subset00-1_data.xz": CONTAINERS["subset00-1_data.xz"]} | saved("arrow", PAGES))
    summary = preprocess("tar", "arrow", "--skip-bad")
    assert summary["read_as"] == ["Arrow", "plain text, a document per file (assumed; see --documents)"]
    assert read_back() == PAGES + PAGES


def test_documents_in_an_archive(read, monkeypatch):
    write({"one.zip": zipped({"a.txt": "a\nb\n", "_SUCCESS": ""})})
    write({"two.zip": zipped({"a": "a\nb\n", "c": "c\nd\ne\n"})})
    assert read("one.zip") == ["a", "b"]
    assert read("two.zip") == ["a\nb", "c\nd\ne"]
    assert read("two.zip", documents="line") == list("abcde")
    monkeypatch.setattr(formats, "MAX_ARCHIVED_DOCUMENT", 5)
    assert read("two.zip") == ["a\nb", *"cde"]


def test_an_error_names_the_member(read):
    write({"in.tar": tar({"a.jsonl": b'"a"\n', "x/b.jsonl": b'"b"\n{\n'})})
    with pytest.raises(UserError, match=r"in\.tar/x/b\.jsonl line 2: "):
        read("in.tar")


NOISE = random.Random(0).randbytes(40_000)
DAMAGED = {
    "in a header.tar": tar(FILES)[:1100],
    "between members.tar": tar(FILES)[:2048],
    "in a member.tar": tar(FILES)[:1540],
    "bad header.tar": tar(FILES).replace(b"0002.txt", b"000?.txt"),
    "checksum.tgz": gzip.compress(tar(FILES))[:-8] + bytes(8),
    "in.zip": CONTAINERS["in.zip"][:-30],
    "second part.bz2": bz2.compress(b"a\n") + b"?" + bz2.compress(NOISE)[1:],
    "in.txt.gz": gzip.compress(b"a\n" * 999)[:12] + b"\xff" * 99,
    "in.arrow": columnar(PAGES)[:-30],
    "in.feather": columnar(PAGES, "file")[:-30],
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_container_stops_the_job(name, read):
    write({name: DAMAGED[name]})
    with pytest.raises(UserError, match=f"{name}.* (is truncated or damaged|is not a whole Arrow file)"):
        read(name, skip_bad=True)


def saved_by(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


def database():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("create table pages (text)")
        return connection.serialize()


TEXT = "\n".join(PAGES).encode()
FOREIGN = [
    ("Word, Excel", saved_by(openpyxl.Workbook().save)),
    ("Word, Excel", zipped({"[Content_Types].xml": "<a/>", "word/document.xml": TEXT})),
    ("EPUB", zipped({"mimetype": "application/epub+zip", "chapter.xhtml": TEXT})),
    ("PDF", b"%PDF-1.4\n" + TEXT),
    ("7z", b"7z\xbc\xaf\x27\x1c" + TEXT),
    ("RAR", b"Rar!\x1a\x07\0" + TEXT),
    ("LZ4", pa.compress(TEXT, "lz4", asbytes=True)),
    ("binary", lzma.compress(TEXT, lzma.FORMAT_ALONE)),
    ("SQLite", database()),
    ("pickle", gzip.compress(pickle.dumps(PAGES))),
    ("pickle", pickle.dumps(PAGES, protocol=0)),
    ("NumPy", saved_by(lambda file: np.save(file, np.array(PAGES, object)))),
    ("ORC", saved_by(lambda file: orc.write_table(pa.table({"text": PAGES}), file))),
    ("HDF5", b"\x89HDF\r\n\x1a\n\0\0" + TEXT),
    ("version of Feather", b"FEA1\0\0\0\0" + TEXT),
    ("cpio", b"070701" + b"0" * 104 + b"a.txt\0" + TEXT),
    ("binary", b"\x81\xa4text\xda" + struct.pack(">H", 2 * len(TEXT)) + 2 * TEXT),  # MessagePack
    ("image", tar(FILES | {"cover.png": b"\x89PNG\r\n\x1a\n" + TEXT})),
    ("Git LFS", b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n"),
    ("MediaWiki", bz2.compress(b'<mediawiki xmlns="x">\n<page>\n')),
    ("WARC", gzip.compress(b"WARC/1.0\r\nWARC-Type: conversion\r\n\r\n" + TEXT)),
    ("HTML", b"\n<!DOCTYPE html>\n" + TEXT),
    ("XML", '<?xml version="1.0"?>\n<a/>'.encode("utf-16")),
    ("XML", b"<DOC>\n<DOCNO>1</DOCNO>\n"),
    ("Hugging Face", tar({"saved/data.arrow": columnar(PAGES), "saved/dataset_info.json": b"{}"})),
    ("binary", NOISE),
    ("binary", np.arange(1000, 9000, 7, dtype=np.uint16).tobytes()),
    ("binary", struct.pack("<QI", len(TEXT), 0x12345678) + TEXT),  # a TFRecord
]


@pytest.mark.parametrize(("what", "content"), FOREIGN, ids=[what for what, _ in FOREIGN])
@pytest.mark.parametrize("name", ["data", "data.jsonl"])
def test_anything_else_is_refused_by_name(name, what, content, read):
    write({name: content})
    with pytest.raises(UserError, match=f"^{name}.* (is|holds) .*{what}"):
        read(name, skip_bad=True)


def test_our_own_dataset_is_refused(preprocess):
    write({"in.txt": "text"})
    preprocess("in.txt")
    with pytest.raises(UserError, match=r"out\.bin is a tokenized dataset"):
        preprocess("out.bin", "--skip-bad", output="again")


OPENINGS = ["BZh is Brittany", "BZh9", "PK Subban", "PAR1 is a receptor", "%PDF-1.4 opens a PDF", "GIF89a", "Rar!"]
OPENINGS += ["WARC/1.0 is a format", "<3", "<documents>", "[1] A note", '["Hi"] he said', '{"Hi," he said}', "\x1b[1m"]
OPENINGS += ["<html> opens a page", '<?xml version="1.0"?> is optional', '<doc id="1" url="u" title="t"> is a tag']
OPENINGS += ['{"a": 1} is an object', '["a", "b"] is a list', '["The Raven"]', "{\\rtf1 opens RTF", "ORC"]


@pytest.mark.parametrize("opening", [*OPENINGS, "x" * 257 + "ustar is a tar format"])
def test_text_that_starts_like_a_container_is_text(opening, read):
    write({"in.txt": f"{opening}\nMore.\n"})
    assert read("in.txt") == [opening, "More."]


def test_json_above_prose_is_text_if_documents_are_chosen(read):
    write({"post.md": '{"text": "a"}\nMore.\n'})
    assert read("post.md", documents="file") == ['{"text": "a"}\nMore.']
    assert read("post.md", skip_bad=True) == ["a"]


@pytest.mark.parametrize("content", ["a\n@\nb\n", "@\na\nb\n"])
def test_zeros_left_by_a_crash_are_one_bad_record(content, read):
    write({"in.txt": content.replace("@", "\0" * 4096)})
    assert read("in.txt", skip_bad=True) == ["a", "b"]
    assert read.skipped == {"invalid encoding": 1}


def test_markup_is_text_on_request(read):
    write({"in.xml.gz": gzip.compress(b"<corpus>\n<p>a</p>\n")})
    with pytest.raises(UserError, match=r"in\.xml\.gz is HTML or XML"):
        read("in.xml.gz", skip_bad=True)
    assert read("in.xml.gz", format="text") == ["<corpus>", "<p>a</p>"]


def article(title, body):
    return f'<doc id="1" url="https://example.org/wiki?curid=1" title="{title}">\n{title}\n\n{body}\n\n</doc>\n'


WIKI = article("Tern", "It dives.\nSea &amp; sky, &lt;5 kg, &amp;lt;.")
WIKI += article("Terns", "") + article("Auk", "Swims.")


@pytest.mark.parametrize("documents", [None, "block"])
def test_wikiextractor(documents, read):
    write({"AA/wiki_00": WIKI, "AA/wiki_01.bz2": bz2.compress(WIKI.replace("\n", "\r\n").encode())})
    assert read("AA", documents=documents) == ["Tern\n\nIt dives.\nSea & sky, <5 kg, &lt;.", "Auk\n\nSwims."] * 2
    assert read.skipped == {"empty": 2}
    assert ("--documents block had no effect" in read.warnings) == bool(documents)


def test_wikiextractors_json_is_never_text(read):
    write({"wiki_00.bz2": bz2.compress(b'{"id": "1", "revid": "2", "url": "u", "title": "Auk", "text": "Swims."}\n')})
    assert read("wiki_00.bz2") == read("wiki_00.bz2", documents="line") == ["Swims."]


@pytest.mark.parametrize(("broken", "line"), [(WIKI[:-8], 14), (WIKI.replace("</doc>\n", "", 1), 1), (WIKI + "a", 20)])
def test_a_broken_article_is_a_bad_record(broken, line, read):
    write({"wiki_00": broken})
    with pytest.raises(UserError, match=f"wiki_00 line {line}: .*</doc>"):
        read("wiki_00")


def test_arrow_streams_that_were_joined_are_refused(read):
    write({"in.arrow": columnar(PAGES) * 2})
    with pytest.raises(UserError, match="goes on after its Arrow stream ends"):
        read("in.arrow", skip_bad=True)


def random_texts(count):
    draws = random.Random(0)
    return [draws.randbytes(500).hex(" ") for _ in range(count)]


PACKERS = {
    "tar": lambda texts: tar({f"{number}.txt": text.encode() for number, text in enumerate(texts)}),
    "tgz": lambda texts: gzip.compress(tar({"a.jsonl": json_lines(texts)}), 1),
    "zip": lambda texts: zipped({"a.json": json.dumps(texts[:200]), "b.txt.zst": like_pzstd(json_lines(texts[200:]))}),
    "arrow": lambda texts: columnar(texts, batch=100),
    "feather": lambda texts: columnar(texts, "file", batch=100),
    "parquet": lambda texts: columnar(texts, "parquet", batch=100),
    "wiki": lambda texts: "".join(article("A", text) for text in texts),
}


@pytest.mark.parametrize("kind", PACKERS)
def test_shards_and_resuming_divide_a_container_exactly(kind, read, small_chunks, monkeypatch):
    monkeypatch.setattr(formats, "MAX_ARCHIVED_DOCUMENT", 10_000)
    write({"in": PACKERS[kind](random_texts(1500))})
    whole, sources, options = read("in"), find_sources(["in"]), ReadOptions()

    def documents(shard, after=(0, -1)):
        chunks = Corpus(sources, options, shard).chunks(after)
        return [[*chunk.documents(options, read.skipped)] for _, chunk, _ in chunks]

    shards = [documents(Shard(number, 3)) for number in range(3)]
    assert len(whole) == 1500 and all(shards[:2])
    assert [text for shard in shards for chunk in shard for text in chunk] == whole
    assert documents(Shard(0, 3), after=(0, 4)) == shards[0][5:]


def peak_of_reading(name):
    """For a process of its own, since `tracemalloc.stop` can crash Python 3.11 while pyarrow's threads run."""
    tracemalloc.start()
    tracemalloc.clear_traces()
    for _ in Corpus(find_sources([name]), ReadOptions()).chunks():
        pass
    return tracemalloc.get_traced_memory()[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", PACKERS)
def test_memory_is_level_at_ten_times_the_input(kind, read):
    write({"small": PACKERS[kind](random_texts(1000)), "large": PACKERS[kind](random_texts(10_000))})
    with ProcessPoolExecutor(1, CONTEXT) as process:
        peaks = list(process.map(peak_of_reading, ["small", "large"]))
    assert peaks[1] < peaks[0] + 1_000_000
