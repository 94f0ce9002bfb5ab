"""`model.frozen`: ELMo's way of using a model. A task learns only a weighted mix of its layers, and an output layer.

The trainer's `model` is just those two, so the encoder gets no gradients, no optimizer state and no best-epoch copy.
"""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from megabpdec.checkpoint.format import write_tensors
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.finetune.tasks.base import TaskHead, TaskSample
from megabpdec.finetune.trainer import FinetuneTrainer

# `transformers` knows no such class and looks for no such file, so it can't load the folder without the mix.
CLASS_PREFIX = "FrozenEncoder"
WEIGHTS_FILE = "frozen.safetensors"
TENSOR_PREFIX = "layer_mix."
CACHE_BYTES = 2 << 30  # of CPU memory, on each rank


class FrozenEncoder:
    """Gives each layer's output, normalised, and keeps it for later epochs and trials while there is room."""

    def __init__(self, model: Any, pools: bool) -> None:
        self.model, self.pools = model.eval().requires_grad_(False), pools
        self.cache: dict[Any, Tensor] = {}
        self._cached_bytes = 0
        ids = torch.zeros(1, 8, dtype=torch.long)
        states = model(input_ids=ids, output_hidden_states=True).get("hidden_states") or []
        if len({each.shape for each in states}) != 1:
            raise UserError(f"The layers of a {model.config.model_type} model can't be mixed. Leave out model.frozen.")
        self.layers, self.width = len(states), states[0].shape[-1]

    def __call__(self, keys: Sequence[Any], inputs: Mapping[str, Tensor]) -> Tensor:
        """[samples, tokens, layers, width], or the mean over the tokens. Samples with equal `keys` are the same."""
        device, found = inputs["input_ids"].device, [self.cache.get(key) for key in keys]
        rows = [row for row, features in enumerate(found) if features is None]
        computed = self._compute({name: value[rows] for name, value in inputs.items()}) if rows else []
        for row, features in zip(rows, computed, strict=True):
            found[row] = features
            if self._cached_bytes + features.nbytes <= CACHE_BYTES:
                self.cache[keys[row]] = features.to("cpu", copy=True)
                self._cached_bytes += features.nbytes
        return pad_sequence([features.to(device) for features in found if features is not None], batch_first=True)

    def _compute(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        is_token = inputs["attention_mask"]
        states = self.model.to(is_token.device)(**inputs, output_hidden_states=True).hidden_states
        # The outputs of a pre-LN model grow with depth, so without a norm its last layers would drown out the others.
        normalised = (F.layer_norm(each.float(), [self.width]) for each in states)
        if self.pools:  # the mix is linear, so pooling first gives the same result from far smaller features
            shares = (is_token / is_token.sum(dim=1, keepdim=True))[..., None]
            return list(torch.stack([(each * shares).sum(dim=1) for each in normalised], dim=1))
        stacked = torch.stack(list(normalised), dim=2)
        return [features[:length] for features, length in zip(stacked, is_token.sum(dim=1).tolist(), strict=True)]


class LayerMix(nn.Module):
    """`output(scale * sum(softmax(logits)[l] * features[l]))`. `config` is the encoder's, with the task's labels."""

    def __init__(self, encoder: FrozenEncoder, config: Any, dropout: float | None) -> None:
        super().__init__()
        self.config = config
        self.logits, self.scale = nn.Parameter(torch.zeros(encoder.layers)), nn.Parameter(torch.ones(()))
        self.dropout, self.output = nn.Dropout(dropout or 0.0), nn.Linear(encoder.width, config.num_labels)
        nn.init.normal_(self.output.weight, std=0.02)
        nn.init.zeros_(self.output.bias)

    def forward(self, features: Tensor) -> Tensor:
        weights = self.scale * self.logits.softmax(dim=0)
        return self.output(self.dropout((weights[:, None] * features).sum(dim=-2)))


class FrozenTrainer(FinetuneTrainer):
    def __init__(
        self,
        encoder: FrozenEncoder,
        mix: LayerMix,
        head: TaskHead,
        pad_id: int,
        uses_token_types: bool,
        dist_ctx: DistContext,
    ) -> None:
        super().__init__(mix, head, pad_id, uses_token_types, dist_ctx)
        self.encoder = encoder

    def describe(self, trains: bool) -> str:
        return f"{super().describe(trains)} The encoder is frozen, under a mix of its {self.encoder.layers} outputs."

    def layer_weights(self) -> list[float]:
        return self.model.logits.detach().softmax(dim=0).tolist()

    def _logits(self, samples: Sequence[TaskSample], inputs: dict[str, Tensor]) -> Tensor:
        keys = [(self.precision, each.inputs.ids.tobytes(), each.inputs.token_types.tobytes()) for each in samples]
        with self.autocast():
            features = self.encoder(keys, inputs)
        return self.model(features)

    def save_pretrained(self, folder: Path) -> None:
        """The config, and one file with the encoder's tensors and the mix's."""
        config = copy.deepcopy(self.model.config)
        config.architectures, config.dtype = [CLASS_PREFIX + self.head.hf_class], torch.float32
        config.save_pretrained(folder)
        untied: dict[int, tuple[str, Tensor]] = {}  # a file can't hold one tensor under two names
        for name, tensor in self.encoder.model.state_dict(keep_vars=True).items():
            untied.setdefault(id(tensor), (name, tensor))
        tensors = dict(untied.values()) | self.model.state_dict(prefix=TENSOR_PREFIX)
        write_tensors({name: each.detach().cpu().contiguous() for name, each in tensors.items()}, folder / WEIGHTS_FILE)
