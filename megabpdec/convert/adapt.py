"""Fitting a pretrained model to a run: to its tokenizer, to more positions and to a larger size."""

import logging
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain

import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec.config import Config
from megabpdec.config.phases import phases_of
from megabpdec.convert.grow import grown
from megabpdec.convert.hf.base import DECODER_START, is_seq2seq
from megabpdec.convert.pretrained import Pretrained
from megabpdec.data.added_tokens import extends, former_pieces, stand_in_id, without_added_tokens
from megabpdec.data.blend import load_data_tokenizer, recorded_vocab_size
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.data.tokenizer_formats import ROLES
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.detection import GENERATOR
from megabpdec.model.model import OUTPUT_MATRIX, WORD_EMBEDDINGS

log = logging.getLogger(__name__)

VOCAB_TENSORS = (WORD_EMBEDDINGS, OUTPUT_MATRIX, "head.vocabulary.bias")  # each has a row for each token, if it exists
USUAL_VOCAB_PADDING = 128  # other tools pad a vocabulary by fewer rows than this


def choose_tokenizer(config: Config, model: Pretrained | None) -> Tokenizer:
    """`data.tokenizer`, or the model's, or the dataset's. The dataset's wins if larger: it may extend the model's."""
    if config.data.tokenizer or config.model.new_tokenizer or not (model and model.tokenizer):
        return load_data_tokenizer(config.data)
    try:
        is_larger = (recorded_vocab_size(config.data) or 0) > model.tokenizer.vocab_size
    except UserError:  # a plan needs no dataset, and a run reports this when it opens the data
        is_larger = False
    return load_data_tokenizer(config.data) if is_larger else model.tokenizer


def with_inherited_decoder(config: Config, source: Architecture, layers: int | None = None) -> Config:
    """A run that continues an encoder-decoder as one takes its decoder's depth, or else `layers` if it resumes."""
    first = phases_of(config)[0].config
    if not (config.model.init_from and is_seq2seq(source) and first.decoder.rules.is_seq2seq):
        return config
    if "decoder.layers" not in config.given:
        config = config.updated("decoder", layers=source.decoder_layers if layers is None else layers)
    wanted = phases_of(config)[0].config.decoder.layers
    if layers is None and wanted != source.decoder_layers:
        raise UserError(
            f"decoder.layers is {wanted}, but the decoder of {config.model.init_from} has {source.decoder_layers}. "
            "Remove decoder.layers. To train a new decoder, start from `megabpdec export --as-encoder` of that model."
        )
    return config


def adapted(model: Pretrained, tokenizer: Tokenizer, config: Config) -> Pretrained:
    """The model with the run's tokenizer, with enough positions, and at the size that `model.grow` asks for."""
    model = with_added_tokens(model)
    original = model.tokenizer
    is_same = original and (original.fingerprint, original.rules) == (tokenizer.fingerprint, tokenizer.rules)
    if config.model.new_tokenizer and is_same:
        log.warning("model.new_tokenizer isn't needed, since the data has the tokenizer of %s.", model.name)
    if original and extends(tokenizer, original):
        model = with_extended_tokenizer(model, tokenizer)
    elif config.model.new_tokenizer:
        model = with_new_tokenizer(model, tokenizer)
    else:
        model = with_original_tokenizer(model, tokenizer, user_confirmed=bool(config.data.tokenizer))
        if original and original.roles.get("mask_token") != tokenizer.roles.get("mask_token"):
            raise UserError(
                f"{model.name} was trained with the mask token {original.roles.get('mask_token')}, and data.tokenizer "
                f"has {tokenizer.roles.get('mask_token')}. Leave out data.tokenizer."
            )
    if is_seq2seq(model.architecture) and not config.decoder.rules.is_seq2seq:
        model = replace(model, architecture=replace(model.architecture, decoder_kind="bpdec", decoder_layers=0))
    start_id = model.provenance.hf_settings.get(DECODER_START, tokenizer.start_id)
    is_as_released = not (model.checkpoint or config.model.new_tokenizer)
    if is_seq2seq(model.architecture) and is_as_released and start_id != tokenizer.start_id:
        log.warning(
            f"The decoder of {model.name} starts from the id {start_id}. This run and its export start it from "
            f"{tokenizer.start_id}, the tokenizer's [CLS] or padding, which it will have to learn."
        )
    encoder, wanted = model.architecture, config.model.max_positions
    if not encoder.has_position_table:  # its length may also shrink
        model = with_positions(model, wanted or max(encoder.max_positions, config.data.seq_len), 0)
    else:
        model = with_positions(model, max(wanted or 0, encoder.max_positions), encoder.position_offset)
    return grown(model, config)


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


def with_added_tokens(model: Pretrained) -> Pretrained:
    """Gives a row to each token that was added to the model's own tokenizer without resizing the embeddings."""
    tokenizer, rows = model.tokenizer, model.architecture.vocab_size
    if not tokenizer or tokenizer.vocab_size <= rows:
        return model
    trained = tokenizer_with_rows(model.name, tokenizer, rows)
    return with_extended_tokenizer(replace(model, tokenizer=trained), tokenizer)


def tokenizer_with_rows(name: str, tokenizer: Tokenizer, rows: int) -> Tokenizer:
    """The tokenizer of the model `name`, without the tokens that were added after its last row."""
    extra, backend = range(rows, tokenizer.vocab_size), tokenizer.backend
    if backend.get_vocab_size(with_added_tokens=False) > rows:  # it may be another model's
        raise UserError(
            f"{name} has a vocabulary of {rows:,}, but its tokenizer has {tokenizer.vocab_size:,}. Save the model's "
            "own tokenizer into that folder. To train with a larger one, keep that in a separate folder."
        )
    examples = ", ".join(repr(backend.id_to_token(index)) for index in extra[:3]) + (", ..." if extra[3:] else "")
    log.warning("%s has no embeddings for %s of its tokenizer's tokens: %s.", name, f"{len(extra):,}", examples)
    return without_added_tokens(tokenizer, rows)


def with_extended_tokenizer(model: Pretrained, tokenizer: Tokenizer) -> Pretrained:
    """Switches to a tokenizer that extends the model's. The old tokens keep their rows."""
    old, rows = model.tokenizer, model.architecture.vocab_size
    assert old
    log.info("New tokens start from the mean of their pieces: %s.", f"{tokenizer.vocab_size - old.vocab_size:,} in all")
    size = tokenizer.vocab_size if model.max_vocab_padding else max(rows, tokenizer.vocab_size)
    grow = partial(with_new_rows, pieces=former_pieces(tokenizer, old), first=old.vocab_size)
    model = model.resized(dict.fromkeys(VOCAB_TENSORS, lambda table: grow(table)[:size]), vocab_size=size)
    return replace(model, tokenizer=tokenizer, max_vocab_padding=0, hf_folder=None)


def with_new_rows(table: Tensor, pieces: list[list[int]], first: int) -> Tensor:
    """`table` with the mean of each new token's `pieces` in the rows from `first` on, which replace any padding."""
    return torch.cat([table[:first], _means(table, pieces), table[first + len(pieces) :]])


def with_new_tokenizer(model: Pretrained, tokenizer: Tokenizer) -> Pretrained:
    """Replaces the tokenizer. A new token's embedding starts as the mean of the old tokens that spell it."""
    if not model.tokenizer:
        remedy = "Add it with `megabpdec import --tokenizer`."
        raise UserError(f"model.new_tokenizer needs the old tokenizer too, and {model.name} has none. {remedy}")
    pieces = old_pieces(model.tokenizer, tokenizer)
    kept = sum(len(piece) == 1 for piece in pieces)
    log.info("%d of the new tokenizer's %d tokens take the embedding of a single old token.", kept, len(pieces))
    model = model.resized(dict.fromkeys(VOCAB_TENSORS, partial(_means, pieces=pieces)), vocab_size=tokenizer.vocab_size)
    if model.architecture.position_offset:
        model = with_positions(model, model.architecture.max_positions, tokenizer.id_of("pad_token") + 1)
    return replace(model, tokenizer=tokenizer, max_vocab_padding=0)


def with_positions(model: Pretrained, max_positions: int, offset: int) -> Pretrained:
    """Extends the position embeddings by repeating them, which keeps what attention has learnt about neighbours."""
    old = model.architecture
    positions = torch.arange(-offset, max_positions)
    rows = (torch.where(positions < 0, positions, positions % old.max_positions) + old.position_offset).clamp(min=0)
    prefix, last = (GENERATOR, old.generator.layers - 1) if old.generator else ("", old.layers - 1)
    decoder_positions = f"{prefix}encoder.{last}.decoder_positions.weight"
    edits = {
        "embeddings.positions.weight": lambda table: table[rows],
        decoder_positions: lambda table: table[torch.arange(max_positions) % len(table)],
    }
    return model.resized(edits, max_positions=max_positions, position_offset=offset)


def _means(table: Tensor, pieces: list[list[int]]) -> Tensor:
    ids, starts = torch.tensor([*chain(*pieces)]), torch.tensor([0, *accumulate(map(len, pieces[:-1]))])
    return F.embedding_bag(ids, table.view(len(table), -1), starts, mode="mean").view(-1, *table.shape[1:])


def old_pieces(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """For each token of `new`, the ids of `old` that spell it: at least one. The two may be of different kinds."""
    old_texts, new_texts = _token_texts(old), _token_texts(new)
    old_id_by_text = {text: index for index, text in enumerate(old_texts) if index not in old.special_ids}
    by_role = {new.start_id: old.start_id}
    by_role |= {new.id_of(role): old.id_of(role) for role in ROLES if role in new.roles and role in old.roles}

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
        return encoded or [stand_in_id(old)]

    return list(map(pieces, range(new.vocab_size), new_texts, old.encode(new_texts)))


def _token_texts(tokenizer: Tokenizer) -> list[str]:
    """The text that each token adds. A token that starts a word includes the space, however the vocabulary marks it."""
    cls = tokenizer.start_id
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
