"""`OBJECTIVES`, the table of built-in objectives, and `ObjectiveSpec`, which gives the sizes of a run's batches.

To add an objective, subclass `ObjectiveKind`, enter it in `OBJECTIVES`, and add it to `SETTINGS_OF_KIND` in the schema.
The built-in ones do their work in C++ (csrc/data).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import NamedTuple, Self

import numpy as np

from megabpdec import _native
from megabpdec.config.schema import Config, DataConfig, DecoderConfig, MixtureComponent, ObjectiveConfig, is_custom
from megabpdec.data.packing import PackingSpec, Samples, max_pairs
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.objectives.batch import TargetGroup
from megabpdec.objectives.custom import CustomFunction

MIN_TEXT_TOKENS = 2  # in a sample: one to read and one to predict
DEFAULT_HEAD = "default"  # the name of the LM head of the objectives that name none

# Appends samples to a batch under construction. The last argument is the step's `objective.rate`, which some ignore.
AddSamples = Callable[[_native.BatchBuffer, _native.Context, Samples, float], None]


class MaxSizes(NamedTuple):
    """The most input tokens, attention keys and targets that one sample gives. Fixed shapes are multiples of these."""

    inputs: int
    keys: int
    targets: int


class MeanSizes(NamedTuple):
    """What a full sample gives on average, as shares of its length. Used to estimate FLOPs."""

    inputs: float
    targets: float
    visible: float  # keys that a query attends to in the encoder
    hidden: float = 0  # keys that only decoder layers attend to, by unmasking


class SampleSizes(NamedTuple):
    max: MaxSizes
    mean: MeanSizes
    reserved: int = 0  # see `PackingSpec`
    reserved_per_document: int = 0


@dataclass(frozen=True)
class ObjectiveSpec:
    """The settings that decide the form of a run's batches."""

    objective: ObjectiveConfig
    data: DataConfig
    decoder: DecoderConfig
    has_windows: bool = False  # the encoder has local layers, so a custom objective's turns may not shuffle the keys
    has_teacher: bool = False

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.objective, config.data, config.decoder, has_teacher=bool(config.distill.teacher))

    @property
    def is_seq2seq(self) -> bool:
        """Whether the decoder has input tokens too, as in an encoder-decoder."""
        return self.decoder.rules.is_seq2seq

    @cached_property
    def components(self) -> list["ObjectiveKind"]:
        """The objectives of the mixture. A single objective is a mixture of one."""
        return [
            (CustomObjective if is_custom(settings.kind) else OBJECTIVES[settings.kind])(settings, self)
            for settings in self.objective.components.values()
        ]

    @cached_property
    def groups(self) -> list[TargetGroup]:
        """The group of each objective's targets."""
        heads = lm_heads(self.objective) or (DEFAULT_HEAD,)
        return [
            TargetGroup(heads.index(settings.head or DEFAULT_HEAD), self.has_teacher and settings.distill)
            for settings in self.objective.components.values()
        ]

    @cached_property
    def max_sizes(self) -> MaxSizes:
        """The bounds for one sample, whichever objective of the mixture gets it."""
        each = [component.sizes().max for component in self.components]
        return MaxSizes(*map(max, zip(*each, strict=True)))

    @cached_property
    def mean_sizes(self) -> MeanSizes:
        each = [component.sizes().mean for component in self.components]
        shares = [component.settings.share for component in self.components]
        return MeanSizes(*np.average(each, axis=0, weights=shares).tolist())

    def packing(self) -> PackingSpec:
        """How text must be packed so that no objective makes a sample longer than `data.seq_len`."""
        each = [component.sizes() for component in self.components]
        reserved = max(sizes.reserved for sizes in each)
        reserved_per_document = max(sizes.reserved_per_document for sizes in each)
        special_tokens = 3 if self.data.has_pairs else 2
        is_plain_mlm = self.objective.is_masked_lm and not self.data.has_pairs
        if not is_plain_mlm and self.data.seq_len - reserved - special_tokens < MIN_TEXT_TOKENS:
            added = f", after reserving {reserved} for the tokens that it adds" if reserved else ""
            raise UserError(
                f"data.seq_len={self.data.seq_len} leaves this objective under {MIN_TEXT_TOKENS} tokens of text in a "
                f"sample{added}. Raise data.seq_len."
            )
        return PackingSpec(reserved, reserved_per_document, self.objective.pair, self.objective.static_copies)


def lm_heads(objective: ObjectiveConfig) -> tuple[str, ...]:
    """The names of the LM heads, beginning with the exported one. Empty if no objective names a head."""
    named = [settings.head for settings in objective.components.values()]
    if not any(named):
        return ()
    heads, exported = list(dict.fromkeys(name or DEFAULT_HEAD for name in named)), objective.export_head
    if exported is None and len(heads) > 1:
        raise UserError(
            f"objective.mixture has the LM heads {', '.join(heads)}, and an exported model has only one. "
            f"Choose it, as in objective.export_head={heads[0]}."
        )
    if exported not in (None, *heads):
        raise UserError(f"objective.export_head={exported} is no objective's head. Choose from: {', '.join(heads)}.")
    return tuple(sorted(heads, key=lambda name: name != exported))


class ObjectiveKind(ABC):
    """One value of `objective.kind`, with its settings."""

    has_query_stream = False  # True if it adds tokens that are queries but not keys
    shuffles_keys = False  # True if the visible keys are neither in written order nor in its reverse, as windows need

    def __init__(self, settings: MixtureComponent, spec: ObjectiveSpec) -> None:
        self.settings, self.spec, self.seq_len = settings, spec, spec.data.seq_len

    @abstractmethod
    def sizes(self) -> SampleSizes:
        """How much the objective makes of one sample."""

    @abstractmethod
    def build(self, tokenizer: Tokenizer, seed: int) -> AddSamples:
        """The function that applies the objective to samples."""

    def mode_token_id(self, tokenizer: Tokenizer) -> int | None:
        """The id that replaces [CLS] in this objective's sequences, as in UL2, if `objective.mode_token` is set."""
        name = self.settings.mode_token
        if name is None:
            return None
        if "cls_token" not in tokenizer.roles:
            raise UserError(f"objective.mode_token replaces [CLS], which {tokenizer.name} doesn't have. Leave it out.")
        token = tokenizer.backend.token_to_id(name)
        if token not in tokenizer.special_ids or name in tokenizer.roles.values():
            raise UserError(
                f"objective.mode_token must be a spare special token of {tokenizer.name}, and {name} isn't. "
                "Take the last sentinels, such as <extra_id_99> of `megabpdec tokenizer --sentinels 100`."
            )
        return token


class MaskedLMObjective(ObjectiveKind):
    """BERT's masked language modelling (MLM), with BPDec's hidden keys."""

    def sizes(self) -> SampleSizes:
        rate, objective = self.settings.rate, self.spec.objective
        hidden = rate * {"targets": 1, "mask": self.settings.mask_share, "none": 0}[objective.hide]
        targets = math.floor(self.settings.highest_rate * self.seq_len) + 1
        if objective.pair != "none":
            targets += max_pairs(self.spec.data)  # each pair's [CLS] is a target
        return SampleSizes(MaxSizes(self.seq_len, self.seq_len, targets), MeanSizes(1, rate, 1 - hidden, hidden))

    def build(self, tokenizer: Tokenizer, seed: int) -> AddSamples:
        return _native.Masking(_target_unit(self.settings), self.settings.mask_share, self.settings.random_share).add


class PermutationObjective(ObjectiveKind):
    """XLNet's permutation language modelling."""

    has_query_stream = True
    shuffles_keys = True

    def sizes(self) -> SampleSizes:
        rate, targets = self.settings.rate, math.floor(self.settings.highest_rate * self.seq_len) + 1
        return SampleSizes(MaxSizes(self.seq_len + targets, self.seq_len, targets), MeanSizes(1 + rate, rate, 1 - rate))

    def build(self, tokenizer: Tokenizer, seed: int) -> AddSamples:
        return _native.Permutation(_target_unit(self.settings)).add


class CausalObjective(ObjectiveKind):
    """Next-token prediction: forward, backward or both."""

    def sizes(self) -> SampleSizes:
        passes = 2 if self.settings.direction == "both" else 1
        tokens = passes * self.seq_len
        return SampleSizes(MaxSizes(tokens, tokens, tokens), MeanSizes(passes, passes, 0.5))

    def build(self, tokenizer: Tokenizer, seed: int) -> AddSamples:
        direction = self.settings.direction
        return _native.Causal(forward=direction != "backward", backward=direction != "forward").add


class PrefixObjective(ObjectiveKind):
    """PrefixLM: a prefix is read in both directions, and the rest is predicted from left to right."""

    def sizes(self) -> SampleSizes:
        length, suffix = self.seq_len, self.settings.suffix
        predicted = suffix / 2
        if self.spec.is_seq2seq:
            mean = MeanSizes(1 - predicted, predicted, 1 - predicted)
        else:
            mean = MeanSizes(1, predicted, 1 - predicted * (2 / 3))
        # Each sequence rounds its number of targets up, so each further one must leave some text out.
        is_rounded_often = suffix < 1 and self.spec.data.format == "doc-sentences"
        per_document = min(length, math.ceil(1 / suffix)) if is_rounded_often else 0
        return SampleSizes(MaxSizes(length, length, min(length, math.ceil(suffix * length) + 1)), mean, 0, per_document)

    def build(self, tokenizer: Tokenizer, seed: int) -> AddSamples:
        return _native.Prefix(self.settings.suffix).add


class SpanCorruptionObjective(ObjectiveKind):
    """T5's span corruption: sentinels replace spans, which are then predicted from left to right."""

    ROUNDING = 3  # the most inputs, and the most targets, that rounding adds to a document

    def sizes(self) -> SampleSizes:
        length, rate = self.seq_len, self.settings.rate
        sentinel_share = self.settings.highest_rate / self.settings.mean_span
        target_share = self.settings.highest_rate + sentinel_share
        if self.spec.is_seq2seq:
            usable, input_share = length, 1 - (rate - sentinel_share)
        else:  # the source and the continuation, each with its sentinels, must fit in one sequence
            usable, input_share = math.floor(length / (1 + 2 * sentinel_share)) - self.ROUNDING, 1
        # Each further document leaves out enough text to make up for its rounding, so that `targets` holds.
        per_document = math.ceil(self.ROUNDING / min(1, max(target_share, 1 / length)))
        targets = min(length, math.ceil(target_share * usable) + self.ROUNDING)
        mean = MeanSizes(input_share, target_share, 1 - rate)
        return SampleSizes(MaxSizes(length, length, targets), mean, length - usable, per_document)

    def build(self, tokenizer: Tokenizer, seed: int) -> AddSamples:
        text_tokens = self.seq_len - self.spec.packing().reserved - 1 - ("cls_token" in tokenizer.roles)
        spans = max(1, round(round(self.settings.highest_rate * text_tokens) / self.settings.mean_span))
        remedy = "lower objective.rate or data.seq_len, or raise objective.mean_span"
        return _native.SpanCorruption(_sentinels(spans, remedy, self.spec, tokenizer), self.settings.mean_span).add


class CM3Objective(ObjectiveKind):
    """CM3's causal masking: a few spans move to the end, and everything is predicted from left to right."""

    def sizes(self) -> SampleSizes:
        length, markers = self.seq_len, 3 * self.settings.most_spans  # two sentinels and an end marker for each span
        per_document = markers if self.spec.data.format == "doc-sentences" else 0
        return SampleSizes(MaxSizes(length, length, length), MeanSizes(1, 1, 0.5), markers, per_document)

    def build(self, tokenizer: Tokenizer, seed: int) -> AddSamples:
        max_spans = self.settings.most_spans
        ids = _sentinels(max_spans + 1, "lower objective.most_spans", self.spec, tokenizer)
        poisson = [math.exp(-1 - math.lgamma(spans + 1)) for spans in range(max_spans + 1)]  # with mean 1
        return _native.CausalMasking(ids[:max_spans], ids[max_spans], list(np.cumsum(poisson))).add


class CustomObjective(ObjectiveKind):
    """A user's Python function, named as `objective.kind=module:name`."""

    def sizes(self) -> SampleSizes:
        length = self.seq_len
        reserved = length - math.floor(length / self.settings.growth)
        return SampleSizes(MaxSizes(length, length, length), MeanSizes(1, 1, 1), reserved)

    def build(self, tokenizer: Tokenizer, seed: int) -> AddSamples:
        return CustomFunction(self.settings, tokenizer, self.spec.is_seq2seq, self.spec.has_windows, seed).add


OBJECTIVES: dict[str, type[ObjectiveKind]] = {
    "mlm": MaskedLMObjective,
    "rtd": MaskedLMObjective,  # the generator's batches, from which the model makes the discriminator's
    "permutation": PermutationObjective,
    "causal": CausalObjective,
    "prefix": PrefixObjective,
    "span": SpanCorruptionObjective,
    "cm3": CM3Objective,
}


def _target_unit(settings: MixtureComponent) -> _native.TargetUnit:
    """`objective.unit`, with the cumulative distribution of its length."""
    if settings.unit in ("ngram", "window"):
        weights = [1 / length for length in range(1, settings.ngram_words + 1)]
    elif settings.unit == "span":
        weights = [(1 - settings.span_p) ** extra_words for extra_words in range(settings.span_words)]
    else:
        weights = [1]
    return _native.TargetUnit(settings.unit, list(np.cumsum(weights) / sum(weights)))


def _sentinels(needed: int, remedy: str, spec: ObjectiveSpec, tokenizer: Tokenizer) -> list[int]:
    """The ids of all the tokenizer's <extra_id_k> that aren't mode tokens. There must be at least `needed`."""
    mode_ids = {component.mode_token_id(tokenizer) for component in spec.components} - {None}
    found = []
    for index in count():
        token = tokenizer.backend.token_to_id(f"<extra_id_{index}>")
        if token is None or token not in tokenizer.special_ids:
            break
        if token not in mode_ids:
            found.append(token)
    if len(found) < needed:
        alternative = f", or {remedy}" if found else ""
        raise UserError(
            f"This objective needs {needed} sentinel tokens (<extra_id_0> and on), and the tokenizer {tokenizer.name} "
            f"has {len(found)} for it. Make one with `megabpdec tokenizer --sentinels "
            f"{max(100, needed + len(mode_ids))}` and preprocess the text again{alternative}."
        )
    return found
