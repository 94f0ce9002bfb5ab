"""How much each objective makes of a row, known from the config alone."""

import math
from typing import NamedTuple

from megabpdec.config import Config
from megabpdec.config.schema import Member
from megabpdec.data.rows import Reading, most_pairs
from megabpdec.errors import UserError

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
    free: int = 0  # as in `Reading`, so that what it makes of a row is never longer than data.seq_len
    spare: int = 0


def needs_of(member: Member, config: Config) -> Needs:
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


def reading_of(config: Config) -> Reading:
    each = [needs_of(member, config) for member in config.objective.members.values()]
    free, spare = max(needs.free for needs in each), max(needs.spare for needs in each)
    is_plain = not config.data.has_pairs and config.objective.is_masked_lm
    if not is_plain and config.data.seq_len - free - (3 if config.data.has_pairs else 2) < FEWEST_TOKENS:
        added = f", once {free} slots are kept for what it adds" * bool(free)
        raise UserError(
            f"data.seq_len={config.data.seq_len} leaves this objective under {FEWEST_TOKENS} tokens of text in a "
            f"row{added}. Raise data.seq_len."
        )
    return Reading(free, spare, config.objective.pair, config.objective.static_copies)
