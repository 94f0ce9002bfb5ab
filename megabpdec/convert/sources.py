"""Opening a pretrained model in any format, and adapting it to a run: to its tokenizer, and to more positions."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec.checkpoint.manager import is_run_or_checkpoint, open_checkpoint
from megabpdec.config.schema import ModelConfig
from megabpdec.convert.hf.model import read_hf
from megabpdec.convert.megatron.checkpoint import read_megatron
from megabpdec.convert.megatron.files import is_megatron
from megabpdec.convert.pretrained import Pretrained
from megabpdec.data.tokenizer import ROLES, Tokenizer
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.model.model import WORD_EMBEDDINGS

log = logging.getLogger(__name__)

VOCAB_TENSORS = (WORD_EMBEDDINGS, "head.vocabulary.bias")  # these have a row for each token
USUAL_VOCAB_PADDING = 128  # other tools pad a vocabulary by fewer rows than this


def open_model(name: str, step: int | None = None, megatron_arguments: Sequence[str] = ()) -> Pretrained:
    """Opens one of our runs or checkpoints, a Megatron checkpoint, or a Hugging Face folder or Hub name."""
    path = Path(name)
    if megatron_arguments and not is_megatron(path):
        raise UserError(f"`{megatron_arguments[0]}` is for a Megatron checkpoint, and {name} isn't one.")
    if is_run_or_checkpoint(path):
        return Pretrained.from_checkpoint(open_checkpoint(path, step, DistContext()))
    if step:
        raise UserError(f"--step is for a MegaBPDec run, and {name} isn't one.")
    if is_megatron(path):
        model = read_megatron(path, megatron_arguments)
        return with_original_tokenizer(model, model.tokenizer, user_confirmed=True) if model.tokenizer else model
    if path.exists() and not (path / "config.json").is_file():
        raise UserError(f"{name} is not a run folder, a checkpoint (ours or Megatron's), or a folder with config.json.")
    return read_hf(name)


def open_init_from(config: ModelConfig, dist_ctx: DistContext) -> Pretrained | None:
    """Opens `model.init_from`, if it is set. Every rank must call this."""
    name = config.init_from
    if not name:
        return None
    if is_run_or_checkpoint(Path(name)):
        with_optimizer = "optimizer" in config.init_with
        return Pretrained.from_checkpoint(open_checkpoint(Path(name), config.init_step, dist_ctx, with_optimizer))
    if config.init_step or config.init_with:
        raise UserError(f"model.init_step and model.init_with are for a MegaBPDec run, and {name} isn't one.")
    with dist_ctx.one_rank_per_node_first():
        return open_model(name)


def with_original_tokenizer(model: Pretrained, tokenizer: Tokenizer, user_confirmed: bool) -> Pretrained:
    """Attaches the tokenizer that the model was trained with, and drops the vocabulary's padding rows.

    Refuses a tokenizer that can't be that one. If the user has confirmed it, a much smaller one gets only a warning.
    """
    name, rows, offset = model.name, model.architecture.vocab_size, model.architecture.position_offset
    size, remedy = tokenizer.vocab_size, "Use the tokenizer that the model was trained with."
    if model.tokenizer and model.tokenizer.fingerprint != tokenizer.fingerprint:
        raise UserError(
            f"{name} has another tokenizer (fingerprint {model.tokenizer.fingerprint}) than {tokenizer.name} "
            f"({tokenizer.fingerprint}). Use {model.tokenizer.name}, or train with model.new_tokenizer=true."
        )
    if size > rows:
        raise UserError(f"{name} has a vocabulary of {rows:,}, but {tokenizer.name} has {size:,}. {remedy}")
    if offset not in (0, tokenizer.id_of("pad_token") + 1):
        raise UserError(
            f"{name} counts positions from the pad id {offset - 1}, but the tokenizer {tokenizer.name} "
            f"pads with {tokenizer.id_of('pad_token')}. {remedy}"
        )
    if not model.tokenizer:
        doubt = f"{name} has no tokenizer, so nothing shows that it was trained with {tokenizer.name}"
        if rows - size >= max(USUAL_VOCAB_PADDING, model.max_vocab_padding + 1):
            doubt += f", and their vocabulary sizes are {rows:,} and {size:,}"
            if not user_confirmed:
                raise UserError(f"{doubt}. If it is the right tokenizer, confirm that by setting data.tokenizer.")
        log.warning("%s.", doubt)
    if model.max_vocab_padding:
        model = model.resized(dict.fromkeys(VOCAB_TENSORS, lambda table: table[:size]), vocab_size=size)
    return replace(model, tokenizer=tokenizer, max_vocab_padding=0)


def with_positions(model: Pretrained, max_positions: int, offset: int) -> Pretrained:
    """Extends the position embeddings by repeating them, which keeps what attention has learnt about neighbours."""
    old = model.architecture
    positions = torch.arange(-offset, max_positions)
    rows = (torch.where(positions < 0, positions, positions % old.max_positions) + old.position_offset).clamp(min=0)
    decoder_positions = f"encoder.{old.layers - 1}.decoder_positions.weight"
    edits = {
        "embeddings.positions.weight": lambda table: table[rows],
        decoder_positions: lambda table: table[torch.arange(max_positions) % len(table)],
    }
    return model.resized(edits, max_positions=max_positions, position_offset=offset)


def with_new_tokenizer(model: Pretrained, tokenizer: Tokenizer) -> Pretrained:
    """Replaces the tokenizer. A new token's embedding starts as the mean of the old tokens that spell it."""
    if not model.tokenizer:
        remedy = "Add it with `megabpdec import --tokenizer`."
        raise UserError(f"model.new_tokenizer needs the old tokenizer too, and {model.name} has none. {remedy}")
    pieces = old_pieces(model.tokenizer, tokenizer)
    ids, starts = torch.tensor([*chain(*pieces)]), torch.tensor([0, *accumulate(map(len, pieces[:-1]))])

    def means(table: Tensor) -> Tensor:
        return F.embedding_bag(ids, table.view(len(table), -1), starts, mode="mean").view(-1, *table.shape[1:])

    kept = sum(len(piece) == 1 for piece in pieces)
    log.info("%d of the new tokenizer's %d tokens take the embedding of a single old token.", kept, len(pieces))
    model = model.resized(dict.fromkeys(VOCAB_TENSORS, means), vocab_size=tokenizer.vocab_size)
    if model.architecture.position_offset:
        model = with_positions(model, model.architecture.max_positions, tokenizer.id_of("pad_token") + 1)
    return replace(model, tokenizer=tokenizer, max_vocab_padding=0)


def old_pieces(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """For each token of `new`, the ids of `old` that spell it: at least one. The two may be of different kinds."""
    old_texts, new_texts = _token_texts(old), _token_texts(new)
    old_id_by_text = {text: index for index, text in enumerate(old_texts) if index not in old.special_ids}
    by_role = {new.id_of(role): old.id_of(role) for role in ROLES if role in new.roles and role in old.roles}
    unknown = old.id_of("unk_token" if "unk_token" in old.roles else "mask_token")

    def pieces(index: int, text: str, encoded: list[int]) -> list[int]:
        if index in by_role:
            return [by_role[index]]
        # The decoded text must agree too: "the" starts a word in WordPiece, but continues one in byte-level BPE.
        same_token = old.backend.token_to_id(new.backend.id_to_token(index) or "")
        if same_token is not None and (old_texts[same_token] == text or same_token in old.special_ids):
            return [same_token]
        if text[:1].isalnum():  # it continues a word, and the old tokenizer can only encode from a word's start
            normalizer = old.backend.normalizer
            encoded = _greedy_split(normalizer.normalize_str(text) if normalizer else text, old_id_by_text) or encoded
        return encoded or [unknown]

    return list(map(pieces, range(new.vocab_size), new_texts, old.encode(new_texts)))


def _token_texts(tokenizer: Tokenizer) -> list[str]:
    """The text that each token adds. A token that starts a word includes the space, however the vocabulary marks it."""
    cls = tokenizer.id_of("cls_token")
    sequences = [[cls], *([cls, index] for index in range(tokenizer.vocab_size))]
    cls_text, *texts = tokenizer.backend.decode_batch(sequences, skip_special_tokens=False)
    return [text.removeprefix(cls_text) for text in texts]


def _greedy_split(text: str, id_by_text: dict[str, int]) -> list[int]:
    """Splits `text` by taking the longest match first. Empty if some part of it has no id."""
    ids = []
    while text:
        piece = next((text[:end] for end in range(len(text), 0, -1) if text[:end] in id_by_text), None)
        if piece is None:
            return []
        ids.append(id_by_text[piece])
        text = text.removeprefix(piece)
    return ids
