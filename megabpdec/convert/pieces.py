"""How an old tokenizer would write each token of a new one, of the same kind or another."""

from megabpdec.data.tokenizer import ROLES, Tokenizer


def old_pieces(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """For each new id, at least one old id."""
    old_texts, new_texts = _texts(old), _texts(new)
    word_endings = {text: index for index, text in enumerate(old_texts) if index not in old.special_ids}
    by_role = {new.id_of(role): old.id_of(role) for role in ROLES if role in new.roles and role in old.roles}
    unknown = old.id_of("unk_token" if "unk_token" in old.roles else "mask_token")

    def pieces(index: int, text: str, encoded: list[int]) -> list[int]:
        if index in by_role:
            return [by_role[index]]
        # The text must agree too: "the" starts a word in WordPiece, and goes on with one in byte-level BPE.
        namesake = old.backend.token_to_id(new.backend.id_to_token(index) or "")
        if namesake is not None and (old_texts[namesake] == text or namesake in old.special_ids):
            return [namesake]
        if text[:1].isalnum():  # inside a word, where the old tokenizer can't be asked to start
            normalizer = old.backend.normalizer
            encoded = _longest_first(normalizer.normalize_str(text) if normalizer else text, word_endings) or encoded
        return encoded or [unknown]

    return list(map(pieces, range(new.vocab_size), new_texts, old.encode(new_texts)))


def _texts(tokenizer: Tokenizer) -> list[str]:
    """What each id adds to a text: a word's first piece brings its space, however the vocabulary marks that."""
    first = tokenizer.id_of("cls_token")
    rows = [[first], *([first, index] for index in range(tokenizer.vocab_size))]
    alone, *texts = tokenizer.backend.decode_batch(rows, skip_special_tokens=False)
    return [text.removeprefix(alone) for text in texts]


def _longest_first(text: str, ids: dict[str, int]) -> list[int]:
    """Empty if some part of the text has no id."""
    found = []
    while text:
        piece = next((text[:end] for end in range(len(text), 0, -1) if text[:end] in ids), None)
        if piece is None:
            return []
        found.append(ids[piece])
        text = text.removeprefix(piece)
    return found
