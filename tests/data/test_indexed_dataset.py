import hashlib
import json
import struct

import pytest

from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.errors import UserError
from tests.datasets import ids_of

TOKENS = struct.pack("<6H", 5, 6, 2, 7, 8, 65_535)
SEQUENCES = struct.pack("<3i3q", 2, 1, 3, 0, 4, 6)
MEGATRON_INDEX = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 3) + SEQUENCES + struct.pack("<3q", 0, 1, 3)
FAIRSEQ_INDEX = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, 8, 3) + SEQUENCES


def write(folder, index, tokens=TOKENS):
    (folder / "data.v1.idx").write_bytes(index)
    (folder / "data.v1.bin").write_bytes(tokens)
    return folder / "data.v1"


@pytest.mark.parametrize("name", ["ag_news_prompt_inputs_document", "wiki200_uint16_text_sentence"])
def test_datasets_that_megatron_wrote(name, shared_data):
    expected = json.loads((shared_data / "megatron/expected.json").read_text())[name]
    dataset = open_dataset(shared_data / "megatron" / name)
    ids = b"".join(ids_of(dataset, i).astype("<i8").tobytes() for i in range(expected["sequences"]))
    assert hashlib.sha256(ids).hexdigest() == expected["sha256_of_all_ids_as_int64_le"]
    assert (dataset.tokens.dtype, dataset.tokens.max()) == (expected["dtype"], expected["max_id"])
    assert dataset.tokens[:10].tolist() == expected["first_ids"]
    sizes = (dataset.documents, len(dataset.lengths), len(dataset.tokens))
    assert sizes == (expected["documents"], expected["sequences"], expected["tokens"])


@pytest.mark.parametrize(
    ("index", "boundaries"),
    [(MEGATRON_INDEX, [0, 1, 3]), (MEGATRON_INDEX + bytes(3), [0, 1, 3]), (FAIRSEQ_INDEX, [0, 2, 3])],
    ids=["megatron", "with modes", "fairseq"],
)
def test_layouts(index, boundaries, tmp_path):
    dataset = open_dataset(write(tmp_path, index))
    assert [ids_of(dataset, i).tolist() for i in range(3)] == [[5, 6], [2], [7, 8, 65_535]]
    assert dataset.boundaries.tolist() == boundaries


@pytest.mark.parametrize("index", [MEGATRON_INDEX, FAIRSEQ_INDEX], ids=["megatron", "fairseq"])
def test_files_cut_at_any_byte_are_refused(index, tmp_path):
    for size in range(len(index)):
        with pytest.raises(UserError, match=r"data\.v1\.idx is truncated"):
            open_dataset(write(tmp_path, index[:size]))
    for size in range(len(TOKENS)):
        with pytest.raises(UserError, match=r"data\.v1\.bin is truncated"):
            open_dataset(write(tmp_path, index, TOKENS[:size]))


def test_missing_and_foreign_files(tmp_path):
    with pytest.raises(UserError, match=r"absent\.idx doesn't exist"):
        open_dataset(tmp_path / "absent")
    with pytest.raises(UserError, match="not a version 1 MMIDIDX"):
        open_dataset(write(tmp_path, b"TNTIDX" + bytes(60)))
    (tmp_path / "data.v1.json").write_text('{"text": "one"}\n{"text": "two"}\n')
    assert open_dataset(write(tmp_path, MEGATRON_INDEX)).metadata == {}
