import errno
import gzip
import json
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import pytest

from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.errors import UserError
from megabpdec.preprocess import ReadOptions, encode, job
from megabpdec.preprocess.corpus import Corpus
from megabpdec.preprocess.job import resumable_folder
from megabpdec.preprocess.sources import find_sources
from megabpdec.preprocess.writer import DatasetWriter
from tests.datasets import ids_of


def command(bpe, *arguments):
    return [sys.executable, "-m", "megabpdec", "preprocess", *arguments, "--tokenizer", bpe.name]


def test_summary_and_metadata(preprocess, tokenizer_folders):
    texts = ["the class ☃", "", " \n", None, "\x01", ["the", "", "class"]]
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    summary = preprocess("in.jsonl", tokenizer=tokenizer_folders / "wordpiece")
    assert (summary["documents"], summary["sequences"], summary["tokens"]) == (2, 3, 5)
    assert summary["skipped"] == {"empty": 2, "no tokens": 1, "null": 1}
    assert summary["unknown_rate"] == 1 / 5
    dataset = open_dataset("out")
    assert (dataset.lengths.tolist(), dataset.boundaries.tolist()) == ([3, 1, 1], [0, 1, 3])
    assert dataset.metadata["tokenizer"]["name"] == str(tokenizer_folders / "wordpiece")
    assert dataset.metadata["tokenizer"]["vocab_size"] == 800


def test_split_sentences(preprocess, read_back):
    Path("in.txt").write_text("One. Two!\n三。四。\n", encoding="utf-8")
    assert preprocess("in.txt", "--split-sentences")["documents"] == 2
    assert read_back() == ["One.", " Two!", "三。", "四。"]


def test_a_long_text_is_tokenized_in_pieces_with_the_same_ids(each_tokenizer, passages, preprocess, monkeypatch):
    monkeypatch.setattr(encode, "MAX_CHARACTERS", 300)
    text = "\n".join(passages)
    Path("in.jsonl").write_text(json.dumps(text))
    assert preprocess("in.jsonl", tokenizer=each_tokenizer.name)["sequences"] == 1
    assert [open_dataset("out").tokens.tolist()] == each_tokenizer.encode([text])


def test_workers_do_not_change_the_output(corpus, preprocess, files_of, small_chunks):
    preprocess(corpus, output="one")
    preprocess(corpus, output="three", workers=3)
    assert files_of("one") == files_of("three")


def test_reading_waits_for_a_slow_disk(corpus, bpe, small_chunks):
    taken = count()
    chunks = (chunk for chunk in Corpus(find_sources([str(corpus)]), ReadOptions()).chunks() if next(taken) >= 0)
    with job.WorkerPool(encode.ChunkEncoder(bpe, ReadOptions(), False), 2) as pool:
        next(pool.encode(chunks))
    assert next(taken) == 2 * job.CHUNKS_AHEAD


@pytest.fixture
def interrupt(preprocess, small_chunks, monkeypatch):
    """Runs a job until the disk fills, just after it has appended a chunk that its saved state doesn't cover."""

    def interrupt(*arguments, after):
        appends, append = count(), DatasetWriter.append

        def append_until_full(writer, block):
            append(writer, block)
            if next(appends) == after:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(job, "SECONDS_BETWEEN_SAVES", 0)
            patch.setattr(DatasetWriter, "append", append_until_full)
            preprocess(*arguments)

    return interrupt


def test_an_interrupted_job_resumes(corpus, preprocess, interrupt, files_of):
    for after in (5, 20):  # within the first file, then within the compressed one
        interrupt(corpus, after=after)
        assert not list(Path().glob("out*"))
    assert "Resuming after" in preprocess(corpus, workers=2)["notes"]
    preprocess(corpus, output="whole")
    assert files_of("out") == files_of("whole")
    assert not list(Path().glob(".*"))


def test_a_job_starts_over_if_its_input_changed(corpus, preprocess, interrupt, read_back):
    interrupt(corpus, after=3)
    (corpus / "a.jsonl").write_text('"new"\n')
    assert "Starting over" in preprocess(corpus)["notes"]
    assert read_back()[0] == "new"


def test_an_old_dataset_is_replaced_only_on_request_and_on_success(corpus, preprocess, interrupt, read_back):
    Path("old.txt").write_text("old")
    preprocess("old.txt")
    with pytest.raises(UserError, match="--overwrite"):
        preprocess(corpus)
    interrupt(corpus, "--overwrite", after=3)
    assert read_back() == ["old"]


def test_a_users_json_file_is_never_replaced(preprocess):
    Path("out.json").write_text('["mine"]')
    Path("other.txt").write_text("other")
    with pytest.raises(UserError, match=r"would replace the input out\.json"):
        preprocess("out.json", "--overwrite")
    with pytest.raises(UserError, match="didn't write"):
        preprocess("other.txt", "--overwrite")
    assert Path("out.json").read_text() == '["mine"]'


def test_two_jobs_cannot_share_an_output(corpus, preprocess):
    with resumable_folder(Path("out")), pytest.raises(UserError, match="Another job is writing out"):
        preprocess(corpus)


def test_standard_input_without_torch(run, bpe, read_back):
    python, *arguments = command(bpe, "-", "--output", "out")
    data = gzip.compress(b'{"text": "a"}\n{"text": "b"}\n')
    done = subprocess.run([python, "-Ximporttime", *arguments], input=data, capture_output=True, check=True)
    assert read_back() == ["a", "b"]
    assert b"JSON Lines" in done.stdout
    assert b" torch\n" not in done.stderr
    assert b" transformers\n" not in done.stderr


@pytest.mark.slow
def test_sigkill_leaves_no_worker_and_the_job_resumes(corpus, bpe, preprocess, files_of):
    inputs = [str(shutil.copytree(corpus, f"copy{n}")) for n in range(10)]
    eager = "from megabpdec import cli; from megabpdec.preprocess import job;"
    eager += "job.SECONDS_BETWEEN_SAVES = 0; cli.main()"
    options = ["--tokenizer", bpe.name, "--output", "out", "--workers", "2"]
    process = subprocess.Popen([sys.executable, "-c", eager, "preprocess", *inputs, *options])
    while not Path(".out.partial/bookmark.json").exists():
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.01)
    children = psutil.Process(process.pid).children()
    process.kill()
    assert process.wait() == -signal.SIGKILL
    _, alive = psutil.wait_procs(children, timeout=10)
    assert len(children) == 2
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)

    assert "Resuming after" in preprocess(*inputs, workers=2)["notes"]
    preprocess(*inputs, output="whole", workers=2)
    assert files_of("out") == files_of("whole")


@pytest.mark.slow
def test_one_50_megabyte_line(run, bpe):
    sentence = " The 東京 class is defined by the statement."
    repeats = 50_000_000 // len(sentence.encode())
    Path("in.txt").write_text(sentence * repeats, encoding="utf-8")
    # Through a small parent, because a child's peak memory starts from its parent's.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    printed = subprocess.check_output([sys.executable, "-c", measure, *command(bpe, "in.txt", "--output", "out")])
    assert int(printed.split()[-1]) < 700_000  # kB
    assert np.array_equal(ids_of(open_dataset("out"), 0), np.tile(bpe.encode([sentence])[0], repeats))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_files_are_the_ones_megatron_writes_and_reads(preprocess, shared_data):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    folder = shared_data / "megatron"
    preprocess(folder / "wiki200.jsonl.gz", "--json-key", "sentences", tokenizer="google-bert/bert-base-uncased")
    for suffix in (".bin", ".idx"):
        assert Path(f"out{suffix}").read_bytes() == (folder / f"wiki200_uint16_text_sentence{suffix}").read_bytes()

    preprocess(folder / "wiki200.jsonl.gz", "--split-sentences", output="own")
    ours, theirs = open_dataset("own"), IndexedDataset("own")
    assert np.array_equal(theirs.document_indices, ours.boundaries)
    assert all(np.array_equal(theirs[i], ids_of(ours, i)) for i in range(len(ours.lengths)))
