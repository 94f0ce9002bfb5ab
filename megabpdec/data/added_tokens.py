"""Tokenizers that *extend* another: they have its ids and its rules, and more entries after them."""

import json
from dataclasses import replace

import tokenizers

from megabpdec.data.tokenizer import Tokenizer
from megabpdec.data.tokenizer_probes import TEST_TEXT, probe_texts

# Ends each piece that `tokenizer --extend` adds to a Unigram model. The normalizer writes it after whole words only.
END_OF_WORD = "\x03"


def extends(new: Tokenizer, old: Tokenizer) -> bool:
    """Whether `new` is `old` with more entries, however they were added."""
    if new.vocab_size <= old.vocab_size or type(new.backend.model) is not type(old.backend.model):
        return False
    keeps_ids = old.backend.get_vocab().items() <= new.backend.get_vocab().items()
    texts = [TEST_TEXT, *probe_texts(old.backend, custom_tokens=[])]
    return keeps_ids and old.roles.items() <= new.roles.items() and all(_splits_alike(new, old, text) for text in texts)


def _splits_alike(new: Tokenizer, old: Tokenizer, text: str) -> bool:
    """Whether both find the same words in `text`, and give each the same pieces unless a new entry is among them."""
    words, size = split_into_words(old, text), old.backend.get_vocab_size(with_added_tokens=False)
    spellings = ((_model_ids(old, word), _model_ids(new, word)) for word in words)
    same_pieces = (before == after or max(after, default=0) >= size for before, after in spellings)
    return words == split_into_words(new, text) and all(same_pieces)


def split_into_words(tokenizer: Tokenizer, text: str) -> list[str]:
    """The strings that the tokenizer's model would get: normalized and pre-tokenized, with no added token cut out."""
    normalizer, pre_tokenizer = tokenizer.backend.normalizer, tokenizer.backend.pre_tokenizer
    text = (text if normalizer is None else normalizer.normalize_str(text)).replace(END_OF_WORD, "")
    return [text] if pre_tokenizer is None else [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]


def former_pieces(new: Tokenizer, old: Tokenizer) -> list[list[int]]:
    """For each id that `new` adds to `old`, the ids that spelt its text in `old`: at least one."""
    added, pieces = new.backend.get_added_tokens_decoder(), []
    for index in range(old.vocab_size, new.vocab_size):
        entry = new.backend.id_to_token(index) or ""
        # An added token is plain text. A model's entry is in the model's own notation, such as "##ing".
        ids = old.encode([entry])[0] if index in added else _model_ids(old, entry.removesuffix(END_OF_WORD))
        pieces.append(ids or [stand_in_id(old)])
    return pieces


def stand_in_id(tokenizer: Tokenizer) -> int:
    """The id that stands for text which the tokenizer drops entirely."""
    return tokenizer.id_of("unk_token" if "unk_token" in tokenizer.roles else "mask_token")


def without_added_tokens(tokenizer: Tokenizer, first_id: int) -> Tokenizer:
    """The tokenizer as it was before it got the added tokens from `first_id` on."""
    pipeline = json.loads(tokenizer.backend.to_str())
    pipeline["added_tokens"] = [token for token in pipeline["added_tokens"] if token["id"] < first_id]
    backend = tokenizers.Tokenizer.from_str(json.dumps(pipeline))
    roles = {role: token for role, token in tokenizer.roles.items() if backend.token_to_id(token) is not None}
    return replace(tokenizer, backend=backend, roles=roles)


def _model_ids(tokenizer: Tokenizer, word: str) -> list[int]:
    try:
        return [token.id for token in tokenizer.backend.model.tokenize(word)]
    except Exception:  # the word needs an unknown token, and the model has none
        return []
