# TEMP-SHIM
from typing import Any

from megabpdec.convert.sources import with_new_tokenizer, with_original_tokenizer, with_positions  # noqa: F401


def with_own_tokenizer(model: Any, tokenizer: Any, is_vouched_for: bool) -> Any:
    return with_original_tokenizer(model, tokenizer, is_vouched_for)
