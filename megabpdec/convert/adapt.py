"""How an old tokenizer would write each token of a new one, of the same kind or another.

Fitting a trained model to a tokenizer, its own or a new one, and to more positions.
"""

import logging
from dataclasses import replace
from itertools import accumulate, chain

import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec.convert.pretrained import Pretrained
from megabpdec.data.tokenizer import ROLES, Tokenizer
from megabpdec.errors import UserError
from megabpdec.model.model import WORDS

log = logging.getLogger(__name__)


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


BY_TOKEN = (WORDS, "head.vocabulary.bias")
USUAL_PADDING = 128  # rows that other tools add to a vocabulary


def with_own_tokenizer(model: Pretrained, tokenizer: Tokenizer, is_vouched_for: bool) -> Pretrained:
    """Refuses a tokenizer that can't be the one the model was trained with. Drops a padded vocabulary's padding."""
    name, rows, offset = model.name, model.architecture.vocab_size, model.architecture.position_offset
    if model.tokenizer and model.tokenizer.fingerprint != tokenizer.fingerprint:
        raise UserError(
            f"{name} has another tokenizer (fingerprint {model.tokenizer.fingerprint}) than {tokenizer.name} "
            f"({tokenizer.fingerprint}). Use {model.tokenizer.name}, or train with model.new_tokenizer=true."
        )
    if tokenizer.vocab_size > rows:
        raise UserError(
            f"{name} has a vocabulary of {rows:,}, but the tokenizer {tokenizer.name} has "
            f"{tokenizer.vocab_size:,}. Use the model's own tokenizer."
        )
    if offset not in (0, tokenizer.id_of("pad_token") + 1):
        raise UserError(
            f"{name} counts positions from the pad id {offset - 1}, but the tokenizer {tokenizer.name} "
            f"pads with {tokenizer.id_of('pad_token')}. Use the model's own tokenizer."
        )
    if not model.tokenizer:
        doubt = f"{name} has no tokenizer, so nothing shows that {tokenizer.name} is the one it was trained with"
        if rows - tokenizer.vocab_size >= max(USUAL_PADDING, model.most_padding + 1):
            doubt += f", and their sizes are {rows:,} and {tokenizer.vocab_size:,}"
            if not is_vouched_for:
                raise UserError(f"{doubt}. If it is, say so by setting data.tokenizer.")
        log.warning("%s.", doubt)
    if model.most_padding:
        size = tokenizer.vocab_size
        model = model.resized(dict.fromkeys(BY_TOKEN, lambda table: table[:size]), vocab_size=size)
    return replace(model, tokenizer=tokenizer, most_padding=0)


def with_new_tokenizer(model: Pretrained, tokenizer: Tokenizer) -> Pretrained:
    """Each new token starts as the mean of its old pieces, so one that both tokenizers have keeps its row."""
    if not model.tokenizer:
        raise UserError(
            f"model.new_tokenizer needs the old tokenizer too, and {model.name} has none. "
            "Add it with `megabpdec import --tokenizer`."
        )
    pieces = old_pieces(model.tokenizer, tokenizer)
    ids, starts = torch.tensor([*chain(*pieces)]), torch.tensor([0, *accumulate(map(len, pieces[:-1]))])

    def means(table: Tensor) -> Tensor:
        return F.embedding_bag(ids, table.view(len(table), -1), starts, mode="mean").view(-1, *table.shape[1:])

    log.info("%d of the new tokenizer's %d tokens are one old token.", sum(len(p) == 1 for p in pieces), len(pieces))
    model = model.resized(dict.fromkeys(BY_TOKEN, means), vocab_size=tokenizer.vocab_size)
    if model.architecture.position_offset:
        model = with_positions(model, model.architecture.max_positions, tokenizer.id_of("pad_token") + 1)
    return replace(model, tokenizer=tokenizer, most_padding=0)


def with_positions(model: Pretrained, count: int, offset: int) -> Pretrained:
    """New positions repeat the trained ones, which keeps what attention has learnt about neighbours."""
    old = model.architecture
    positions = torch.arange(-offset, count)
    rows = (torch.where(positions < 0, positions, positions % old.max_positions) + old.position_offset).clamp(min=0)
    edits = {
        "embeddings.positions.weight": lambda table: table[rows],
        f"encoder.{old.layers - 1}.decoder_positions.weight": lambda table: table[torch.arange(count) % len(table)],
    }
    return model.resized(edits, max_positions=count, position_offset=offset)
