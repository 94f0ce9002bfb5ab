"""An embedding model as sentence-transformers builds it: an encoder, its pooling, and the layers after that."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.checkpoint.format import write_tensors
from megabpdec.convert.hf.sentence_modules import PREFIX, SETTINGS, read_module_tensors
from megabpdec.data.hf_folder import COPY_AGAIN, HFFolder
from megabpdec.embeddings.spec import DISTANCE_ORDERS, EmbeddingSpec
from megabpdec.errors import UserError, one_line
from megabpdec.utils.files import write_json


class Dense(nn.Module):
    """Its attributes' names, and `LayerNorm`'s, are those of the stored tensors."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        inputs, outputs = config["in_features"], config["out_features"]
        self.linear = nn.Linear(inputs, outputs, config.get("bias", True))
        activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
        self.activation_function = {"Identity": nn.Identity, **vars(nn.modules.activation)}[activation]()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        output = self.activation_function(self.linear(vectors))
        return output + self.residual(vectors) if self.residual else output


class LayerNorm(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config["dimension"])

    def forward(self, vectors: Tensor) -> Tensor:
        return self.norm(vectors)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=-1)


LAYERS: dict[str, Any] = {
    "Dense": Dense,
    "LayerNorm": LayerNorm,
    "Normalize": lambda config: Normalize(),
    "Dropout": lambda config: nn.Dropout(config.get("dropout", 0.2)),
}


class SentenceModel(nn.Module):
    def __init__(self, encoder: Any, spec: EmbeddingSpec, folder: HFFolder) -> None:
        super().__init__()
        self.encoder, self.config, self.spec = encoder, encoder.config, spec
        tensors = {name.removeprefix(PREFIX): value for name, value in read_module_tensors(folder, spec.files).items()}
        try:
            built = {path: LAYERS[kind](spec.files.get(f"{path}/config.json", {})) for kind, path in spec.modules[2:]}
            self.layers = nn.ModuleDict(built)
            self.layers.load_state_dict(tensors)
            self.size = self._after_pooling(torch.zeros(1, len(spec.pooling) * self.config.hidden_size)).shape[1]
        except (KeyError, TypeError, RuntimeError) as error:
            problem = f"The modules of {spec.name} don't fit their weights or its pooling ({one_line(error)})"
            raise UserError(f"{problem}. Leave out embedding.pooling if you set it. Otherwise: {COPY_AGAIN}") from None

    def forward(self, input_ids: Tensor, attention_mask: Tensor, unpooled: Tensor) -> Tensor:
        """The first `unpooled` tokens of each text, its prompt, are left out of the pooling."""
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state.float()
        is_pooled = attention_mask.bool() & (torch.arange(states.shape[1], device=states.device) >= unpooled[:, None])
        return self._after_pooling(torch.cat([_pool(mode, states, is_pooled) for mode in self.spec.pooling], dim=1))

    def _after_pooling(self, vectors: Tensor) -> Tensor:
        for layer in self.layers.values():
            vectors = layer(vectors)
        return vectors[:, : self.spec.files[SETTINGS].get("truncate_dim")].float()

    def write_modules(self, folder: Path) -> None:
        """Everything but the encoder."""
        for _, path in self.spec.modules:
            (folder / path).mkdir(exist_ok=True)
        for file, content in self.spec.files.items():
            write_json(folder / file, content)
        for path, layer in self.layers.items():
            if layer.state_dict():
                write_tensors(layer.state_dict(), folder / path / "model.safetensors")


def _pool(mode: str, states: Tensor, is_pooled: Tensor) -> Tensor:
    ranks = is_pooled * torch.arange(1, states.shape[1] + 1, device=states.device)  # positions from 1, or 0
    if mode in ("cls", "lasttoken"):
        return states[range(len(states)), (is_pooled.int() if mode == "cls" else ranks).argmax(dim=1)]
    if mode == "max":
        return states.masked_fill(~is_pooled[..., None], -torch.inf).amax(dim=1)
    weights = (ranks if mode == "weightedmean" else is_pooled).float()[..., None]
    total = weights.sum(dim=1).clamp(min=1)
    return (states * weights).sum(dim=1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def similarities(kind: str, first: Tensor, second: Tensor) -> Tensor:
    """Of each of the vectors `first` with each of `second`. Any leading dimensions are a batch."""
    if kind in DISTANCE_ORDERS:
        return -torch.cdist(first, second, DISTANCE_ORDERS[kind], compute_mode="donot_use_mm_for_euclid_dist")
    if kind == "cosine":
        first, second = F.normalize(first, dim=-1), F.normalize(second, dim=-1)
    return first @ second.mT
