"""`--overwrite` removes only what we wrote."""

import shutil
from pathlib import Path

import pytest

from megabpdec.config.schema import DataConfig
from megabpdec.data.blend import build_training_dataset
from megabpdec.errors import UserError
from megabpdec.preprocess import writer
from megabpdec.preprocess.writer import DatasetWriter
from tests.data.test_hashing import VERSION_1, copy
from tests.data.test_packing import write_by_hand

NOT_OURS = "which megabpdec didn't write"


@pytest.fixture(params=["preprocess", "merge"])
def write(request, preprocess, run):
    """Writes the text "new" to `out`."""
    Path("in.txt").write_text("new")
    Path("old.txt").write_text("old")
    preprocess("in.txt", output="part")
    if request.param == "merge":
        return lambda *options: run("merge", "part", "--output", "out", *options)
    return lambda *options: preprocess("in.txt", *options)


def contents():
    return {path.name: path.readlink() if path.is_symlink() else path.read_bytes() for path in Path().glob("out.*")}


def test_other_files_are_kept(write, preprocess):
    def other_tools_dataset():
        write_by_hand(Path("out"), [[[10, 11]]])

    for steps in [
        [lambda: Path("out.bin").write_text("a model's weights")],
        [lambda: Path("out.idx").write_text("a book's index")],
        [lambda: Path("out.bin").symlink_to("unmounted")],
        [other_tools_dataset],
        [lambda: preprocess("old.txt"), other_tools_dataset],
        [lambda: copy(VERSION_1 / "data", "out"), other_tools_dataset],
    ]:
        for step in steps:
            step()
        before = contents()
        with pytest.raises(UserError, match=NOT_OURS):
            write("--overwrite")
        assert contents() == before
        for name in before:
            Path(name).unlink()


def test_our_datasets_and_their_copies_are_replaced(write, preprocess, run, read_back):
    preprocess("old.txt", output="old")
    write_by_hand(Path("theirs"), [[[10, 11]]])
    run("merge", "theirs", "--output", "merged")
    for source in ("old", "merged", VERSION_1 / "data"):
        copy(source, "out")
        write("--overwrite")
        assert read_back() == ["new"]


def test_a_file_that_appears_during_the_job_is_kept(write, monkeypatch):
    append = DatasetWriter.append
    monkeypatch.setattr(DatasetWriter, "append", lambda *given: (append(*given), Path("out.bin").write_text("mine")))
    with pytest.raises(UserError, match=NOT_OURS):
        write("--overwrite")
    assert contents() == {"out.bin": b"mine"}


def test_a_job_that_died_while_publishing_can_be_run_again(write, preprocess, read_back, monkeypatch):
    publish = writer.publish
    for suffix in (".json", ".bin", ".idx"):

        def publish_or_die(temporary, final, suffix=suffix):
            if final.suffix == suffix:
                raise OSError("the power is cut")
            publish(temporary, final)

        preprocess("old.txt", "--overwrite")
        with monkeypatch.context() as patch, pytest.raises(OSError, match="power"):
            patch.setattr(writer, "publish", publish_or_die)
            write("--overwrite")
        write("--overwrite")
        assert read_back() == ["new"]


def test_a_shard_is_finished_or_empty_only_if_its_files_say_so(preprocess, run, bpe):
    Path("in.txt").write_text("the only document")
    first, empty = (preprocess("in.txt", "--shard", f"{number}/2")["dataset"] for number in range(2))
    assert len(build_training_dataset(DataConfig(train="out-*"), bpe, 0).sources) == 1
    for suffix in (".bin", ".idx"):
        shutil.copyfile(first + suffix, empty + suffix)
    with pytest.raises(UserError, match="written for other"):
        run("merge", "out", "--output", "all")
    with pytest.raises(UserError, match=NOT_OURS):
        preprocess("in.txt", "--shard", "1/2")
