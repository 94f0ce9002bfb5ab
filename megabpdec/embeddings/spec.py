"""What a sentence-transformers folder says about embedding a text: its modules, prompts and lengths.

That library isn't used here. Its loader would bypass our checks of a model's folder, and its trainer needs `datasets`
and `accelerate`.
"""

from dataclasses import dataclass
from typing import Any, Literal, Self

from megabpdec.convert.hf.sentence_modules import SETTINGS, read_modules
from megabpdec.data.hf_folder import MODULE_LIST, HFFolder
from megabpdec.errors import UserError
from megabpdec.finetune.settings import EmbeddingSettings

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
AFTER_POOLING = {"Dense", "LayerNorm", "Normalize", "Dropout"}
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
        if not is_dense or not set(kinds[2:]) <= AFTER_POOLING:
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
