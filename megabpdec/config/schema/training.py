"""How steps are taken."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from megabpdec.config.schema.fields import (
    BatchSize,
    BelowOne,
    Listed,
    NonNegativeInt,
    OffIfNull,
    PositiveInt,
    Section,
    StepRange,
    StepsOrShare,
    require,
)

CPU_MICRO_BATCH = 32  # the default there, since more rows are no faster


class TrainConfig(Section):
    steps: PositiveInt = 100_000
    """The length of the schedule."""
    global_batch: BatchSize = 256
    """Rows in each step, over all ranks."""
    micro_batch: PositiveInt | Literal["auto"] | None = None
    """The most rows that a rank holds at once, or `auto`: the most that fit. It changes only speed, memory and
    rounding. By default `auto` on a GPU and 32 on a CPU; a resumed run keeps a value that it was given."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on a GPU or CPU that has it in hardware, fp16 on an older GPU, and otherwise fp32."""
    recompute: bool = False
    """Recompute each block in the backward pass, to save memory."""
    compile: Literal["auto"] | bool = "auto"
    """Fuse each block's small operations with `torch.compile`. `auto` does so on a GPU."""
    profile: StepRange | None = None
    """Steps, such as `10-12`, of which each rank writes a profiler trace to `profile/` in the run's folder."""
    validate_every: NonNegativeInt = 1000
    """Steps between validations. There is also one before the first step, and one after the last. 0 turns them off."""
    validate_rows: PositiveInt = 1024
    """The most rows in a validation. They, and their masks, are the same every time and for every seed."""

    def micro_batch_on(self, gpu: bool) -> int | Literal["auto"]:
        """The setting, or its default for that kind of device."""
        return self.micro_batch or ("auto" if gpu else CPU_MICRO_BATCH)


class OptimizerConfig(Section):
    name: Literal["adamw", "lamb"] = "adamw"
    """LAMB is for very large batches."""
    lr: NonNegativeFloat = 1e-4
    """The peak learning rate."""
    schedule: Literal["linear", "cosine", "wsd"] = "linear"
    """What follows the warm-up. `wsd` (warmup-stable-decay) holds the peak, then falls linearly."""
    warmup: StepsOrShare = 0.06
    """Steps, such as `500`, or a share of `train.steps`, such as `0.06`."""
    cooldown: StepsOrShare = 0.1
    """How long `wsd` falls: steps, or a share of `train.steps`, which `1.0` is all of."""
    final_lr: NonNegativeFloat = 0.0
    """The rate that the schedule falls towards."""
    clip: Annotated[NonNegativeFloat, OffIfNull] = 1.0
    """The largest gradient norm. 0 turns clipping off."""
    betas: Annotated[tuple[BelowOne, BelowOne], Listed] = (0.9, 0.98)
    """Decay rates of the two moments."""
    eps: PositiveFloat = 1e-6
    """Added to the root of the second moment."""
    weight_decay: Annotated[NonNegativeFloat, OffIfNull] = 0.01
    """Decoupled, and not applied to biases or norms."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.final_lr <= self.lr, "optimizer.final_lr is above optimizer.lr")
        return self


class ParallelConfig(Section):
    """Data parallelism takes the ranks that these leave."""

    tensor: PositiveInt = 1
    """Ranks that share each block's heads and MLP, and the vocabulary."""
    sequence: bool = False
    """Those ranks also share out the tokens for norms, dropout and residuals."""
    pipeline: PositiveInt = 1
    """Stages."""
    zero: Annotated[int, Field(ge=1, le=3)] = 1
    """Data ranks share out the optimizer state (1), the gradients too (2), or the weights too (3)."""
    offload: bool = False
    """Keep the optimizer's state, and run its step, on the CPU."""
