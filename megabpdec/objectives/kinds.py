"""From one objective's settings to the function that adds its rows to a batch. The work is done in csrc/data."""

import math
from collections.abc import Callable, Iterator
from itertools import count, takewhile
from typing import Any

import numpy as np

from megabpdec import _native
from megabpdec.config import Config
from megabpdec.config.schema import Member
from megabpdec.data.rows import Rows
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.objectives.own import OwnObjective
from megabpdec.objectives.sizes import reading_of

Add = Callable[[_native.Draft, _native.Context, Rows, float], None]  # the last is this step's rate


def adder(member: Member, config: Config, tokenizer: Tokenizer) -> Add:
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
            text = config.data.seq_len - reading_of(config).free - 2
            spans = max(1, round(round(member.highest_rate * text) / member.mean_span))
            remedy = "lower objective.rate or data.seq_len, or raise objective.mean_span"
            return _native.SpanCorruption(_sentinels(spans, remedy, config, tokenizer), member.mean_span).add
        case "cm3":
            most = member.most_spans
            *sentinels, end = _sentinels(most + 1, "lower objective.most_spans", config, tokenizer)[: most + 1]
            poisson = [math.exp(-1 - math.lgamma(spans + 1)) for spans in range(most + 1)]
            return _without_rate(_native.CausalMasking(sentinels, end, list(np.cumsum(poisson))).add)
    return _without_rate(OwnObjective(member, config, tokenizer).add)


def needs_words(member: Member) -> bool:
    return member.kind in ("mlm", "permutation") and member.unit != "token"


def mode_id(member: Member, tokenizer: Tokenizer) -> int | None:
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


def _choice(member: Member) -> _native.Choice:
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
