"""A fine-tuning job's trials: one training for each learning rate and seed, each of which keeps its best epoch."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from megabpdec.finetune.results import Assessment, FinetuneResult, Trial
from megabpdec.finetune.settings import FinetuneSettings
from megabpdec.finetune.trainer import BaseTrainer

log = logging.getLogger(__name__)

AnyTrainer = TypeVar("AnyTrainer", bound=BaseTrainer)


@dataclass(frozen=True)
class Trials(Generic[AnyTrainer]):
    task: str
    model: str
    settings: FinetuneSettings
    samples: Sequence[Any]  # to train on
    new_trainer: Callable[[int], AnyTrainer]  # from a seed
    assess: Callable[[AnyTrainer], Assessment]  # on the dev data

    def run(self, with_jackknife: bool) -> tuple[FinetuneResult, AnyTrainer]:
        """Also returns the trainer that holds the best model."""
        trials: list[Trial] = []
        for lr in self.settings.optimizer.lr:
            at_lr: list[Trial] = []
            for seed in self.settings.run.seed:
                trainer, epoch, kept = self._train(lr, seed)
                if all(kept.score > trial.score for trial in at_lr):
                    best_at_lr = trainer
                jackknife = kept.jackknife() if with_jackknife else ()
                at_lr.append(Trial(lr, seed, kept.score, kept.scores, epoch, jackknife, trainer.layer_weights()))
            trials += at_lr
            result = FinetuneResult(self.task, self.model, trials, counts=kept.counts)
            if result.best_lr == lr:
                best = best_at_lr
        return result, best

    def _train(self, lr: float, seed: int) -> tuple[AnyTrainer, int, Assessment]:
        """The trainer with the weights of the epoch that is kept, that epoch's number, and its scores."""
        log.info(f"Fine-tuning on {self.task} with learning rate {lr:g} and seed {seed}.")
        trainer, last_step = self.new_trainer(seed), self.settings.total_steps(len(self.samples))
        keeps_best = self.settings.train.keep_epoch == "best"
        kept: Assessment | None = None
        for epoch, (step, loss) in enumerate(trainer.train(self.samples, lr, seed), start=1):
            found = self.assess(trainer)
            log.info(f"Epoch {epoch:,}, step {step:,}: training loss {loss:.4f}; {found.describe('dev examples')}")
            if kept is None or not keeps_best or found.score >= kept.score:
                kept, kept_epoch = found, epoch
                if keeps_best and step < last_step:
                    weights = {name: value.to("cpu", copy=True) for name, value in trainer.model.state_dict().items()}
        assert kept
        trainer.model.cpu()  # frees the device for the next trial
        if kept_epoch < epoch:
            log.info(f"Keeping epoch {kept_epoch:,}, which scored best.")
            trainer.model.load_state_dict(weights)
        return trainer, kept_epoch, kept
