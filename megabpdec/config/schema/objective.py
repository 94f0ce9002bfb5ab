"""What is predicted."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, StringConstraints, model_validator

from megabpdec.config.schema.fields import (
    Integer,
    NonNegativeInt,
    OffIfNull,
    Section,
    Share,
    StepsOrShare,
    is_own,
    kind_or_own,
    require,
)

Words = Annotated[int, Field(ge=1, le=1000), Integer]

_RATE = ("rate", "initial_rate", "rate_steps")
_UNIT = ("unit", "ngram_words", "span_words", "span_p")
# The keys that only some kinds read.
KEYS_OF = {
    "mlm": (*_RATE, *_UNIT, "mask_share", "random_share"),
    "permutation": (*_RATE, *_UNIT),
    "causal": ("direction",),
    "prefix": ("suffix",),
    "span": (*_RATE, "mean_span"),
    "cm3": ("most_spans",),
    "own": ("growth",),
}
KINDS = tuple(KEYS_OF)[:-1]
XLNET = {"rate": 1 / 6, "unit": "window", "ngram_words": 5}


class OneObjective(Section):
    kind: Annotated[str, kind_or_own("objective.kind", *KINDS)] = "mlm"
    """`mlm`, `permutation`, `causal`, `prefix`, `span`, `cm3`, or a function of your own as `module:name`."""
    rate: Share = 0.15
    """The share of ordinary tokens that are targets; 1/6 for `permutation`. Validation always uses it."""
    initial_rate: Share | None = None
    """The rate at step 1, from which it moves in a straight line to `objective.rate`. Default: it never changes."""
    rate_steps: Annotated[StepsOrShare, Field(gt=0)] | None = None
    """The step at which it gets there, or a share of the run. Default: the last step."""
    mask_share: Share = 0.8
    """The share of targets replaced by the mask token."""
    random_share: Share = 0.1
    """The share replaced by a random ordinary token. The rest stay as they are."""
    unit: Literal["token", "word", "ngram", "span", "window"] = "token"
    """What is chosen together: `token`, `word`, `ngram`, `span`, or `window`, which `permutation` has by default."""
    ngram_words: Words = 3
    """The longest n-gram, or a window's longest run of tokens (5 for `permutation`). Chances fall as 1/n."""
    span_words: Words = 10
    """The longest span drawn by `unit=span`, in words."""
    span_p: Share = 0.2
    """The parameter of its geometric length. A smaller one makes longer spans."""
    direction: Literal["forward", "backward", "both"] = "forward"
    """In which `causal` reads."""
    suffix: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The largest share of a sequence that `prefix` predicts."""
    mean_span: Annotated[float, Field(ge=1)] = 3.0
    """The mean length of a span that `kind=span` corrupts, in tokens."""
    most_spans: Words = 5
    """The most spans that `cm3` moves in one sequence."""
    growth: Annotated[float, Field(ge=1, le=16)] = 1.0
    """How many times longer your own objective may make a sequence."""
    mode_token: str | None = None
    """A special token that opens each sequence in place of `[CLS]`, to tell a mixture's members apart."""

    @property
    def highest_rate(self) -> float:
        return max(self.rate, self.initial_rate or 0)

    def idle_keys(self) -> list[str]:
        """Those that are set, and that this kind doesn't read."""
        defaults = OneObjective(kind=self.kind)
        idle = {key for keys in KEYS_OF.values() for key in keys} - {
            *KEYS_OF["own" if is_own(self.kind) else self.kind]
        }
        return sorted(key for key in idle if getattr(self, key) != getattr(defaults, key))

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_kind(cls, given: Any) -> Any:
        return XLNET | given if isinstance(given, dict) and given.get("kind") == "permutation" else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        total = self.mask_share + self.random_share
        require(total <= 1 + 1e-9, "objective.mask_share and objective.random_share add up to more than 1")
        if self.rate_steps:
            require(self.initial_rate is not None, "objective.rate_steps needs an objective.initial_rate to start from")
        return self


class Member(OneObjective):
    share: PositiveFloat = 1.0


class ObjectiveConfig(OneObjective):
    hide: Literal["targets", "mask", "none"] = "targets"
    """Keys of a masked sequence that the encoder can't see: every target, only mask tokens, or none, as in BERT."""
    handover: StepsOrShare = 0.1
    """The last steps of the run, or a share of it, that are trained as stock tools will run the model: no key is
    hidden, and the head reads the encoder. 0 turns the whole hand-over off, which is the paper's method."""
    handover_every: NonNegativeInt = 20
    """One earlier step in so many is trained that way too, so that a checkpoint from the middle of the run can be
    exported. They begin after a tenth of the run, or after step 1,000 if that is sooner. 0: none."""
    static_copies: Annotated[int, Field(ge=0, le=1 << 16), Integer, OffIfNull] = 0
    """Fixed draws of each row's targets and pairs, which epochs take in turn. BERT has 10. 0 draws anew each time."""
    pair: Literal["none", "nsp", "sop"] = "none"
    """The sentence-level task: next-sentence or sentence-order prediction. It needs a `data.format` of pairs."""
    mixture: Annotated[dict[Annotated[str, StringConstraints(pattern=r"^\w+$")], Member], Field(max_length=64)] = {}
    """Objectives that share the rows: `{mlm: 3, causal: 1}`, or by name, each with a `share` and keys from above."""

    @property
    def members(self) -> dict[str, Member]:
        """By name. An objective that stands alone is a mixture of one."""
        name = "own" if is_own(self.kind) else self.kind
        return self.mixture or {name: Member(**{key: getattr(self, key) for key in OneObjective.model_fields})}

    @property
    def is_masked_lm(self) -> bool:
        return all(member.kind == "mlm" for member in self.members.values())

    @property
    def hides_keys(self) -> bool:
        return self.hide != "none" and any(m.kind == "mlm" or is_own(m.kind) for m in self.members.values())

    def overridden_keys(self) -> list[str]:
        """Those that are set for all members, and that none takes. In a resolved config, each has every key."""
        usual = OneObjective(kind=self.kind)
        return [
            key
            for key in OneObjective.model_fields
            if all(getattr(self, key) != getattr(other, key) for other in (usual, *self.members.values()))
        ]

    @model_validator(mode="before")
    @classmethod
    def _members_inherit(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(mixture := given.get("mixture") or {}, dict):
            return given
        shared = {key: value for key, value in given.items() if key in OneObjective.model_fields}

        def whole(name: str, own: Any) -> dict[str, Any]:
            own = own if isinstance(own, dict) else {} if own is None else {"share": own}
            require(name in KINDS or "kind" in shared | own, f"objective.mixture's `{name}` needs a `kind`")
            return shared | ({"kind": name} if name in KINDS else {}) | own

        members, kind = {name: whole(name, own) for name, own in mixture.items()}, given.get("kind", "mlm")
        require(
            not members or kind in ["mlm", *(member["kind"] for member in members.values())],
            f"objective.kind={kind} is in no member of objective.mixture. For it alone, set objective.mixture=null",
        )
        return given | {"mixture": members}
