"""What a Hugging Face folder says about its model's origin and use."""

from pathlib import Path

from megabpdec.checkpoint.provenance import Provenance
from megabpdec.files import read_json


def read_provenance(folder: Path, max_positions: int) -> Provenance:
    stated = {"sentence_bert_config.json": "max_seq_length", "tokenizer_config.json": "model_max_length"}
    lengths = [read_json(folder / file).get(key) for file, key in stated.items() if (folder / file).is_file()]
    length = next((length for length in lengths if isinstance(length, int) and length > 0), max_positions)
    return Provenance(trained_length=min(length, max_positions))
