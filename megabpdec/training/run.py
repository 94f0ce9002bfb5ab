"""`Run`: a run that is ready to train, as seen from one of its phases. `prepare` in setup.py makes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from megabpdec import __version__
from megabpdec.checkpoint.format import CheckpointMetadata, PhaseRecord, Progress, Provenance
from megabpdec.config import Config
from megabpdec.config.phases import origin_of
from megabpdec.data.blend import BlendedDataset
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.model.architecture import Architecture
from megabpdec.objectives.builder import Objective
from megabpdec.optim.lr_scheduler import get_lr
from megabpdec.training.initial_state import InitialState
from megabpdec.training.teacher import TeacherSource
from megabpdec.training.timeline import PhaseSteps, Timeline


@dataclass(frozen=True)
class Phase:
    """A run without phases is one of these."""

    name: str
    config: Config  # from `Timeline.config_in_steps`, with every derived size filled in
    architecture: Architecture
    train_data: BlendedDataset
    objective: Objective
    valid_data: BlendedDataset | None
    valid_objective: Objective
    teacher: TeacherSource | None


@dataclass(frozen=True)
class Run(Phase):
    """Its own fields are those of the phase that it is in."""

    recipe: Config  # the whole config, in the user's units, with absolute paths and the encoder's sizes
    phases: Sequence[Phase]
    index: int  # of this phase
    timeline: Timeline
    tokenizer: Tokenizer
    start: InitialState
    provenance: Provenance

    def in_phase(self, index: int) -> Self:
        """The run as seen from another phase. It keeps its `start`."""
        return replace(self, index=index, **vars(self.phases[index]))

    def each_phase(self) -> list[Self]:
        return [self.in_phase(index) for index in range(len(self.phases))]

    def with_micro_batch(self, setting: int | str) -> Self:
        """With this `train.micro_batch` wherever none is set."""

        def with_it(config: Config) -> Config:
            return config.updated("train", micro_batch=config.train.micro_batch or setting)

        phases = [replace(phase, config=with_it(phase.config)) for phase in self.phases]
        return replace(self, recipe=with_it(self.recipe), phases=phases).in_phase(self.index)

    @property
    def plan(self) -> PhaseSteps:
        return self.timeline.phases[self.index]

    @property
    def milestones(self) -> list[int]:
        """`checkpoint.milestones`, and each phase's last step."""
        return sorted({*self.config.checkpoint.milestones, *(phase.steps[-1] for phase in self.timeline.phases)})

    def setting(self, name: str) -> str:
        """The name by which the user can change a setting in the present phase."""
        return origin_of(name, self.name, self.recipe)

    def samples(self, step: int) -> range:
        return self.plan.samples(step)

    def lr(self, step: int) -> float:
        span = self.timeline.lr_spans[self.index]
        return get_lr(self.config.optimizer, step + 1 - span.start, len(span))

    def epochs(self, share: float, dataset_size: int) -> float:
        return share * self.plan.size / dataset_size

    def checkpoint_metadata(self, progress: Progress) -> CheckpointMetadata:
        begun = [phase._record() for phase in self.each_phase()[: self.index + 1]]
        next_sample = self.samples(progress.step).stop if progress.step else self.plan.first_sample
        longest = max(phase.config.data.seq_len for phase in self.phases[: self.index + 1])
        source = self.provenance
        if longest > self.config.data.seq_len:
            source = source.model_copy(update={"trained_length": source.length_after(longest)})
        return CheckpointMetadata(
            release=__version__,
            progress=progress,
            architecture=self.architecture,
            config=self.config,
            recipe=self.recipe,
            phases=begun,
            origin=self.start.origin,
            position=self.train_data.order.position_at(next_sample),
            data=begun[-1].data,
            tokenizer=self.tokenizer.fingerprint,
            valid_data=begun[-1].valid_data,
            source=source,
            teacher=self.teacher.fingerprint if self.teacher else None,
        )

    def _record(self) -> PhaseRecord:
        return PhaseRecord(
            name=self.name,
            steps=len(self.plan.steps),
            batch_sizes=self.plan.batch,
            architecture=self.architecture,
            data=self.train_data.identity,
            valid_data=self.valid_data.identity if self.valid_data else [],
            cuts=self.train_data.cuts,
        )
