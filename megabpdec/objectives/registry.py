"""How much each objective makes of a row, known from the config alone.

From one objective's settings to the function that adds its rows to a batch. The work is done in csrc/data.
"""

import math
from collections.abc import Callable, Iterator
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np

from megabpdec import _native
from megabpdec.config import Config
from megabpdec.config.schema import MixtureComponent
from megabpdec.data.packing import PackingSpec, Rows, most_pairs
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.objectives.custom import OwnObjective

ROUNDING = 3  # the most that rounding adds to a document under span corruption, in inputs and in targets
FEWEST_TOKENS = 2  # of text in a row, if there is to be something to read and something to predict


class Sizes(NamedTuple):
    """The most that one row gives."""

    inputs: int
    keys: int
    targets: int


class Shape(NamedTuple):
    """What a full row gives on average, for each of its tokens."""

    inputs: float
    targets: float
    seen: float  # the share of a row's keys that an input sees in the encoder
    hidden: float = 0  # the share that decoder layers can reveal


class Needs(NamedTuple):
    sizes: Sizes
    shape: Shape
    free: int = 0  # as in `PackingSpec`, so that what it makes of a row is never longer than data.seq_len
    spare: int = 0


def needs_of(member: MixtureComponent, config: Config) -> Needs:
    length, rate, is_apart = config.data.seq_len, member.rate, config.decoder.kind == "cross"
    chosen = math.floor(member.highest_rate * length) + 1
    whole = Sizes(length, length, length)
    match member.kind:
        case "mlm":
            hidden = rate * {"targets": 1, "mask": member.mask_share, "none": 0}[config.objective.hide]
            pairs = most_pairs(config.data) * (config.objective.pair != "none")
            return Needs(Sizes(length, length, chosen + pairs), Shape(1, rate, 1 - hidden, hidden))
        case "permutation":
            return Needs(Sizes(length + chosen, length, chosen), Shape(1 + rate, rate, 1 - rate))
        case "causal":
            passes = 2 if member.direction == "both" else 1
            return Needs(Sizes(*[passes * length] * 3), Shape(passes, passes, 0.5))
        case "prefix":
            predicted = member.suffix / 2
            shape = Shape(1 - predicted * is_apart, predicted, 1 - predicted * (1 if is_apart else 2 / 3))
            is_rounded_often = member.suffix < 1 and config.data.format == "doc-sentences"
            sizes = Sizes(length, length, min(length, math.ceil(member.suffix * length) + 1))
            return Needs(sizes, shape, spare=min(length, math.ceil(1 / member.suffix)) * is_rounded_often)
        case "span":
            sentinels = member.highest_rate / member.mean_span
            written = member.highest_rate + sentinels
            usable = length if is_apart else math.floor(length / (1 + 2 * sentinels)) - ROUNDING
            # A further document pays for its rounding in text, which keeps the bound on the targets tight.
            spare = math.ceil(ROUNDING / min(1, max(written, 1 / length)))
            sizes = Sizes(length, length, min(length, math.ceil(written * usable) + ROUNDING))
            return Needs(sizes, Shape(1 - (rate - sentinels) * is_apart, written, 1 - rate), length - usable, spare)
        case "cm3":
            markers = 3 * member.most_spans  # two sentinels and an end for each
            return Needs(whole, Shape(1, 1, 0.5), markers, markers * (config.data.format == "doc-sentences"))
    return Needs(whole, Shape(1, 1, 1), length - math.floor(length / member.growth))


def row_sizes(config: Config) -> Sizes:
    """Whichever objective takes the row."""
    each = [needs_of(member, config).sizes for member in config.objective.members.values()]
    return Sizes(*map(max, zip(*each, strict=True)))


def row_shape(config: Config) -> Shape:
    members = config.objective.members.values()
    shapes, total = [needs_of(member, config).shape for member in members], sum(member.share for member in members)
    columns = zip(*shapes, strict=True)
    return Shape(*(sum(m.share * x for m, x in zip(members, column, strict=True)) / total for column in columns))


def packing_spec(config: Config) -> PackingSpec:
    each = [needs_of(member, config) for member in config.objective.members.values()]
    free, spare = max(needs.free for needs in each), max(needs.spare for needs in each)
    is_plain = not config.data.has_pairs and config.objective.is_masked_lm
    if not is_plain and config.data.seq_len - free - (3 if config.data.has_pairs else 2) < FEWEST_TOKENS:
        added = f", once {free} slots are kept for what it adds" * bool(free)
        raise UserError(
            f"data.seq_len={config.data.seq_len} leaves this objective under {FEWEST_TOKENS} tokens of text in a "
            f"row{added}. Raise data.seq_len."
        )
    return PackingSpec(free, spare, config.objective.pair, config.objective.static_copies)


Add = Callable[[_native.Draft, _native.Context, Rows, float], None]  # the last is this step's rate


def adder(member: MixtureComponent, config: Config, tokenizer: Tokenizer) -> Add:
    match member.kind:
        case "mlm":
            return _native.Masking(_choice(member), member.mask_share, member.random_share).add
        case "permutation":
            return _native.Permutation(_choice(member)).add
        case "causal":
            return _without_rate(_native.Causal(member.direction != "backward", member.direction != "forward").add)
        case "prefix":
            return _without_rate(_native.Prefix(member.suffix).add)
        case "span":
            text = config.data.seq_len - packing_spec(config).free - 2
            spans = max(1, round(round(member.highest_rate * text) / member.mean_span))
            remedy = "lower objective.rate or data.seq_len, or raise objective.mean_span"
            return _native.SpanCorruption(_sentinels(spans, remedy, config, tokenizer), member.mean_span).add
        case "cm3":
            most = member.most_spans
            *sentinels, end = _sentinels(most + 1, "lower objective.most_spans", config, tokenizer)[: most + 1]
            poisson = [math.exp(-1 - math.lgamma(spans + 1)) for spans in range(most + 1)]
            return _without_rate(_native.CausalMasking(sentinels, end, list(np.cumsum(poisson))).add)
    return _without_rate(OwnObjective(member, config, tokenizer).add)


def needs_words(member: MixtureComponent) -> bool:
    return member.kind in ("mlm", "permutation") and member.unit != "token"


def mode_id(member: MixtureComponent, tokenizer: Tokenizer) -> int | None:
    if member.mode_token is None:
        return None
    token = tokenizer.backend.token_to_id(member.mode_token)
    if token not in tokenizer.special_ids or member.mode_token in tokenizer.roles.values():
        raise UserError(
            f"objective.mode_token must be a spare special token of {tokenizer.name}, and {member.mode_token} isn't. "
            "Take the last sentinels, such as <extra_id_99> of `megabpdec tokenizer --sentinels 100`."
        )
    return token


def _without_rate(add: Callable[[_native.Draft, _native.Context, Rows], None]) -> Add:
    return lambda draft, context, rows, rate: add(draft, context, rows)


def _choice(member: MixtureComponent) -> _native.Choice:
    if member.unit in ("ngram", "window"):
        weights = [1 / length for length in range(1, member.ngram_words + 1)]
    elif member.unit == "span":
        weights = [(1 - member.span_p) ** extra_words for extra_words in range(member.span_words)]
    else:
        weights = [1]
    return _native.Choice(getattr(_native.Unit, member.unit), list(np.cumsum(weights) / sum(weights)))


def _sentinels(needed: int, remedy: str, config: Config, tokenizer: Tokenizer) -> list[int]:
    """All that the tokenizer has, but for those that serve as mode tokens."""
    modes = {mode_id(member, tokenizer) for member in config.objective.members.values()}
    ids: Iterator[Any] = (tokenizer.backend.token_to_id(f"<extra_id_{index}>") for index in count())
    found = [token for token in takewhile(tokenizer.special_ids.__contains__, ids) if token not in modes]
    if len(found) < needed:
        raise UserError(
            f"This objective needs {needed} sentinel tokens (<extra_id_0> and on), and the tokenizer {tokenizer.name} "
            f"has {len(found)} for it. Make one with `megabpdec tokenizer --sentinels "
            f"{max(100, needed + len(modes - {None}))}` and preprocess the text again{f', or {remedy}' * bool(found)}."
        )
    return found
