import gzip
import io
import json
import operator
import re
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pydoc_data.topics import topics

import pytest
import sentencepiece
from typer.main import get_command

from megabpdec.cli import app
from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.data.tokenizer import load_tokenizer
from megabpdec.preprocess import ReadOptions, chunks
from megabpdec.preprocess.corpus import Corpus
from megabpdec.preprocess.formats import warn_of_unused_options
from megabpdec.preprocess.sources import find_sources
from megabpdec.preprocess.tokenizer_training import TokenizerSpec, train_tokenizer
from megabpdec.utils.logging import log_to_screen
from tests.datasets import ids_of

CLI = get_command(app)  # once, since building it takes longer than most of these commands


@pytest.fixture(scope="session")
def passages():
    english = [block for name in sorted(topics)[:30] for block in topics[name].split("\n\n") if block.strip()]
    return english + ["Café naïve Ångström. 東京は大きい。 Привет, мир! किताब <a/> [b]"] * 20


@pytest.fixture(scope="session")
def tokenizer_folders(passages, tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")
    for kind in ("wordpiece", "bpe", "sentencepiece"):
        train_tokenizer(passages, TokenizerSpec(kind, 800, sentinels=4), kind).save(root / kind)
    return root


@pytest.fixture(params=["wordpiece", "bpe", "sentencepiece"])
def each_tokenizer(request, tokenizer_folders):
    return load_tokenizer(str(tokenizer_folders / request.param))


@pytest.fixture(scope="session")
def bpe(tokenizer_folders):
    """Loses nothing, so decoding its ids shows exactly what was read."""
    return load_tokenizer(str(tokenizer_folders / "bpe"))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder, and returns what it prints with --json."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")

    def run(*arguments):
        with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
            assert not CLI.main([*map(str, arguments), "--json"], standalone_mode=False)
        return json.loads(stdout.getvalue()) | {"notes": stderr.getvalue()}

    return run


@pytest.fixture
def preprocess(run, bpe):
    def preprocess(*arguments, output="out", workers=1, tokenizer=bpe.name):
        return run("preprocess", *arguments, "--tokenizer", tokenizer, "--output", output, "--workers", workers)

    return preprocess


@pytest.fixture
def read_back(bpe):
    def read_back(prefix="out"):
        dataset = open_dataset(prefix)
        return [bpe.backend.decode(ids_of(dataset, i).tolist()) for i in range(len(dataset.lengths))]

    return read_back


@pytest.fixture
def corpus(passages, tmp_path):
    """A folder of several formats and sizes, with an empty file and records to skip."""
    folder = tmp_path / "corpus"
    folder.mkdir()
    lines = [json.dumps({"text": text}) + "\n" for text in [*passages, "", None]]
    (folder / "a.jsonl").write_text("".join(lines))
    (folder / "b.txt").touch()
    (folder / "c.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))
    (folder / "d.json").write_text(json.dumps(passages[:50], indent=1))
    return folder


@pytest.fixture(scope="session")
def agrees_with_sentencepiece():
    def check(tokenizer, model, texts):
        """The two libraries may order pieces differently when the scores tie, as in "=" "==" and "==" "="."""
        theirs = sentencepiece.SentencePieceProcessor(model_proto=model).encode(texts)
        ours = tokenizer.encode(texts)
        assert list(map(sorted, ours)) == list(map(sorted, theirs))
        assert sum(map(operator.eq, ours, theirs)) > 0.95 * len(texts)

    return check


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_SIZE", 5_000)


@pytest.fixture
def files_of(tmp_path):
    """A dataset's files, without the times that PREFIX.json records."""
    return lambda name: [
        re.sub(rb'"mtime_ns": \d+', b"", (tmp_path / f"{name}{suffix}").read_bytes())
        for suffix in (".bin", ".idx", ".json")
    ]


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads a corpus in an empty folder, without tokenizing it. Keeps the counts and warnings as attributes."""
    monkeypatch.chdir(tmp_path)

    def read(*arguments, **options):
        options, read.skipped, read.read_as = ReadOptions(**options), Counter(), set()
        documents = []
        log_to_screen()
        with redirect_stderr(io.StringIO()) as stderr:
            for _, chunk, _ in Corpus(find_sources(arguments), options).chunks():
                documents += chunk.documents(options, read.skipped)
                read.read_as.add(chunk.read_as)
            warn_of_unused_options(options, read.read_as)
        read.warnings = stderr.getvalue()
        return documents

    return read
