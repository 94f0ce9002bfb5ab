"""What a sentence-transformers folder says about embedding a text, and the layers that follow its encoder.

That library isn't used here. Its loader would bypass our checks of a model's folder, and its trainer needs `datasets`
and `accelerate`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.checkpoint.format import write_tensors
from megabpdec.convert.hf.sentence_modules import PREFIX, SETTINGS, read_module_tensors, read_modules
from megabpdec.data.hf_folder import COPY_AGAIN, MODULE_LIST, HFFolder
from megabpdec.errors import UserError, one_line
from megabpdec.finetune.settings import EmbeddingSettings
from megabpdec.utils.files import write_json

Role = Literal["query", "document", "any"]  # `any` is for a symmetric task

ENCODER_SETTINGS = "sentence_bert_config.json"
# Each way of pooling, and its key in the configs that every version of the library reads.
POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
PROMPT_NAMES = {"query": ["query"], "document": ["document", "passage", "corpus"]}  # the first that is set counts
DISTANCE_ORDERS = {"euclidean": 2, "manhattan": 1}
SIMILARITIES = ("cosine", "dot", *DISTANCE_ORDERS)


@dataclass(frozen=True)
class EmbeddingSpec:
    """The JSON files of a sentence-transformers model, by their path in its folder."""

    name: str  # for messages
    files: dict[str, Any]

    @classmethod
    def read(cls, folder: HFFolder, hidden_size: int, settings: EmbeddingSettings) -> Self:
        """A plain encoder gets mean pooling. `settings` replace the model's own."""
        files = read_modules(folder)
        if not files:
            kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
            files[MODULE_LIST] = [
                {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for index, (path, kind) in enumerate(kinds.items())
            ]
            files["1_Pooling/config.json"] = _pooling_config("mean", hidden_size)
        for file in [file for file in files if file.startswith("sentence_")]:  # early versions named it for the model
            files[ENCODER_SETTINGS] = files.pop(file)
        spec = cls(folder.name, {SETTINGS: {}, ENCODER_SETTINGS: {}} | files)
        spec._check_modules()
        if settings.pooling:
            spec.files[spec._pooling_file] = _pooling_config(settings.pooling, hidden_size, spec.pools_prompt)
        given = {"query": settings.query_prompt, "document": settings.document_prompt}
        prompts = dict(spec.files[SETTINGS].get("prompts") or {})
        for role, text in given.items():
            if text:
                prompts |= {
                    name: "" if text == "none" else text for name in PROMPT_NAMES[role] if name in (role, *prompts)
                }
        spec.files[SETTINGS] = spec.files[SETTINGS] | {"prompts": prompts}
        return spec

    @property
    def modules(self) -> list[tuple[str, str]]:
        """Each module's class and folder."""
        return [(module["type"].rpartition(".")[2], module["path"]) for module in self.files[MODULE_LIST]]

    @property
    def _pooling_file(self) -> str:
        return f"{self.modules[1][1]}/config.json"

    @property
    def pooling(self) -> list[str]:
        """Several ways of pooling are concatenated."""
        config = self.files[self._pooling_file]
        modes = config.get("pooling_mode") or [mode for mode, key in POOLING_KEYS.items() if config.get(key)] or "mean"
        return [modes] if isinstance(modes, str) else modes

    @property
    def pools_prompt(self) -> bool:
        return bool(self.files[self._pooling_file].get("include_prompt", True))

    @property
    def similarity(self) -> str:
        return str(self.files[SETTINGS].get("similarity_fn_name") or "cosine").removesuffix("_product")

    @property
    def lowercases(self) -> bool:
        return bool(self.files[ENCODER_SETTINGS].get("do_lower_case"))

    def prompt(self, role: Role) -> str:
        settings = self.files[SETTINGS]
        names = PROMPT_NAMES.get(role) or [settings.get("default_prompt_name")]
        return next(filter(None, map(settings["prompts"].get, names)), "")

    def max_length(self, role: Role) -> int | None:
        """Set only if the model has a limit of its own for queries or for documents."""
        return self.files[ENCODER_SETTINGS].get(f"{role}_length")

    def _check_modules(self) -> None:
        kinds = [kind for kind, _ in self.modules]
        configs = [self.files.get(f"{path}/config.json", {}) for _, path in self.modules[1:]]
        features = {config.get(f"module_{end}_name") for config in configs for end in ("input", "output")}
        is_dense = kinds[:2] == ["Transformer", "Pooling"] and features <= {None, "sentence_embedding"}
        if not is_dense or not set(kinds[2:]) <= LAYERS.keys():
            raise UserError(
                f"{self.name} doesn't give one dense vector for a text: its modules are {', '.join(kinds)}. "
                f"To use its encoder with mean pooling, give a copy of its folder without {MODULE_LIST}."
            )
        for what, found, known in (
            ("pooling", self.pooling, POOLING_KEYS),
            ("similarity", [self.similarity], SIMILARITIES),
        ):
            if not set(found) <= set(known):
                raise UserError(f"{self.name} has the {what} {', '.join(found)}. We know {', '.join(known)}.")

    def as_trained(self, seq_len: int) -> Self:
        """For the model that contrastive training makes of this one."""
        prompts = self.files[SETTINGS]["prompts"] | {role: self.prompt(role) for role in ("query", "document")}
        settings = self.files[SETTINGS] | {"similarity_fn_name": "cosine", "prompts": prompts}
        encoder = self.files[ENCODER_SETTINGS] | {"max_seq_length": seq_len, "do_lower_case": self.lowercases}
        return type(self)(self.name, self.files | {SETTINGS: settings, ENCODER_SETTINGS: encoder})

    def without_role_lengths(self) -> Self:
        limits = ("query_length", "document_length")
        encoder = {key: value for key, value in self.files[ENCODER_SETTINGS].items() if key not in limits}
        return type(self)(self.name, self.files | {ENCODER_SETTINGS: encoder})


def _pooling_config(mode: str, hidden_size: int, pools_prompt: bool = True) -> dict[str, Any]:
    modes = {key: name == mode for name, key in POOLING_KEYS.items()}
    return {"word_embedding_dimension": hidden_size, **modes, "include_prompt": pools_prompt}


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
    """An encoder, its pooling, and the layers after that."""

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
