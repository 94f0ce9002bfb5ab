"""The frozen masked LM whose predictions a student learns from."""

from dataclasses import dataclass

import torch

from megabpdec.config.schema import DistillConfig
from megabpdec.model.model import Model
from megabpdec.objectives.batch import Batch
from megabpdec_kernels.cross_entropy import SoftTargets


@dataclass(frozen=True)
class Teacher:
    model: Model  # an encoder and its head, with a logit bias and the student's vocabulary size
    settings: DistillConfig
    vocabulary: slice  # the rows of its output matrix for which this rank has the student's logits

    @torch.no_grad()
    def __call__(self, batch: Batch) -> SoftTargets:
        """Stops short of the logits, which the loss computes a chunk at a time."""
        head, settings = self.model.head, self.settings
        assert head
        hidden = head.transform(self.model.run_layers(batch)["encoded"])
        weight, bias = head.vocabulary.weight[self.vocabulary], head.vocabulary.bias[self.vocabulary]
        return SoftTargets(hidden, weight, bias, settings.weight, settings.temperature)
