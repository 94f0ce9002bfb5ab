from functools import partial

import pytest

from tests.jobs import command
from tests.sabotage import cap_memory

HUGE = 10**12
TOKENIZER = "tokenizer --kind bpe --vocab-size"


capped = partial(command, before=cap_memory, timeout=30)


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        (f"{TOKENIZER} {HUGE}", "--vocab-size"),
        (f"{TOKENIZER} 4000000 --sentinels 3000000", "--sentinels"),
        (f"{TOKENIZER} 500 --sentinels 500", "--sentinels"),
        (f"{TOKENIZER} 500 --sample-mb inf", "--sample-mb"),
        (f"preprocess --tokenizer tokenizer --workers {HUGE}", "--workers"),
        (f"preprocess --tokenizer tokenizer --shard 0/{HUGE}", "--shard"),
    ],
)
def test_a_huge_number_is_refused_by_name(manual, tmp_path, arguments, option):
    words = arguments.replace("--tokenizer tokenizer", f"--tokenizer {manual}/tokenizer").split()
    assert option in capped(*words, manual / "text.jsonl", "--output", tmp_path / "out").error()
    assert not list(tmp_path.iterdir())
