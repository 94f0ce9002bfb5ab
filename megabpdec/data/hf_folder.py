"""Finding a Hugging Face model's folder, on disk or on the Hub, and reading its config.

Files come from the Hub only when they are asked for, so a model can be refused before its weights are downloaded.
"""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from megabpdec.errors import UserError, first_line
from megabpdec.utils.files import read_json, read_json_value
from megabpdec.utils.logging import list_some
from megabpdec.utils.text import read_text

log = logging.getLogger(__name__)

HFConfig = dict[str, Any]  # the contents of a config.json

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
CONFIG_FILES = ("config.json", "bert_config.json")  # the second is the name in Google's releases
GENERATOR_CONFIG = "generator_config.json"  # for pytorch_model.generator.bin, which some DeBERTa-v3 folders have
ADAPTER_CONFIG = "adapter_config.json"
MODULE_LIST = "modules.json"  # of sentence-transformers
MODEL_MARKERS = (*CONFIG_FILES, ADAPTER_CONFIG, MODULE_LIST)  # a model's folder has one of these
CARD_FILE = "README.md"
VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
# The weights, in the order in which `transformers` looks for them.
USUAL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
INDEX_SUFFIX = ".index.json"  # of the file that lists the shards
LFS_POINTER = b"version https://git-lfs"
COPY_AGAIN = "Copy or download it again."


@dataclass(frozen=True)
class HFFolder:
    name: str  # as the user gave it
    root: Path  # holds the model card and the licence
    subfolder: str = ""  # of the model's own files, in the old layout of sentence-transformers
    named_file: Path | None = None  # set if the user named one of the folder's files
    hub_files: Sequence[str] = ()  # what `fetch` can download, relative to `root`

    @property
    def path(self) -> Path:
        """The folder with the config, the tokenizer and the weights."""
        return self.root / self.subfolder

    @property
    def is_from_hub(self) -> bool:
        """Offline, such a folder holds what is in the cache, and has no `hub_files`."""
        return not os.path.lexists(self.name)

    def find(self, *patterns: str, within: Path | None = None) -> list[Path]:
        """The matching files in `path`, or else in `within`, whether or not they have been downloaded yet."""
        folder = within or self.path
        files = [self.root / file for file in self.hub_files] or list(folder.glob("*"))
        in_folder = sorted(file for file in files if file.parent == folder and not file.is_dir())
        return [file for pattern in patterns for file in in_folder if fnmatchcase(file.name, pattern)]

    def fetch(self, files: Iterable[Path]) -> None:
        """Downloads the files if they are on the Hub. Refuses one that only points to its content."""
        for file in files:
            if self.hub_files:
                _download(self.name, file.relative_to(self.root).as_posix(), commit=self.root.name)
            if not file.exists():
                raise UserError(f"{file} is missing, or links to a missing file. {COPY_AGAIN}")
            with file.open("rb") as stream:
                if stream.read(len(LFS_POINTER)) == LFS_POINTER:
                    raise UserError(f"{file} is a Git LFS pointer. Run `git lfs pull` in its folder.")

    @cached_property
    def config_file(self) -> Path:
        found = self.find(*CONFIG_FILES)
        if not found:
            self.require_no_adapter()
            raise UserError(
                f"{self.name} is not a run, a checkpoint (ours or Megatron's), or a model with a config.json. "
                "If it holds a model's weights, add the config with `model.config.save_pretrained`."
            )
        if self.named_file and ".generator." in self.named_file.name:
            return next(iter(self.find(GENERATOR_CONFIG)), found[0])
        return self.named_file if self.named_file in found else found[0]

    @cached_property
    def config(self) -> HFConfig:
        """It always has a `model_type`."""
        self.fetch([self.config_file])
        config = read_json(self.config_file)
        return config | {"model_type": str(config.get("model_type") or self._implied_model_type(config))}

    def _implied_model_type(self, config: HFConfig) -> str:
        """Configs from before 2020 name no model type, and most of them are BERT's."""
        of_classes = model_types_of_classes(config)
        if of_classes:
            return of_classes[0]
        problem = f'The {self.config_file.name} of {self.name} has no "model_type"'
        # RoBERTa has BERT's settings and tensors, but counts positions differently.
        has_berts_settings = config.get("type_vocab_size") not in (None, 1) and not config.get("pad_token_id")
        if not has_berts_settings or self.find("merges.txt", "*.model"):
            raise UserError(f'{problem}. Add its type, as in "model_type": "bert" or "model_type": "roberta".')
        log.warning("%s, so it is read as BERT.", problem)
        return "bert"

    def require_no_adapter(self) -> None:
        """Even beside the base model's weights, since `transformers` applies it to them if PEFT is installed."""
        if self.find(ADAPTER_CONFIG):
            raise UserError(
                f"{self.name} holds a PEFT adapter, such as LoRA ({ADAPTER_CONFIG}). Merge it into its base model "
                "with `merge_and_unload()`, and save the result to a new folder with `save_pretrained`."
            )


def open_hf_folder(name: str) -> HFFolder:
    """`name` is a Hub name, a model's folder, its config or weights file, or a folder with one model in it."""
    path = Path(name)
    if path.is_dir():
        folder = HFFolder(name, _model_folder_in(path))
    elif path.exists() or path.is_symlink():
        if path.name not in CONFIG_FILES and not path.name.removesuffix(INDEX_SUFFIX).endswith(WEIGHTS_SUFFIXES):
            raise UserError(f"{name} is neither config.json nor PyTorch weights. Give the model's folder, unpacked.")
        folder = HFFolder(name, path.parent, named_file=path)
    elif HUB_NAME.fullmatch(name):
        folder = _open_on_hub(name)
    else:
        raise UserError(
            f"{name} doesn't exist. Give a folder, or a name on the Hub such as google-bert/bert-base-cased."
        )
    return replace(folder, subfolder=_encoder_subfolder(folder))


def _model_folder_in(path: Path) -> Path:
    """`path` itself if it holds a model, or else the only model below it."""
    if _holds_model(path) or any((path / file).exists() for file in USUAL_FILES):
        return path
    if (path / "refs/main").is_file():  # a model's folder in the Hub's cache
        snapshot = path / "snapshots" / read_text(path / "refs/main").strip()
        if snapshot.is_dir():
            return snapshot
    models = sorted(filter(_holds_model, [*path.glob("[!.]*/"), *path.glob("snapshots/*/")]))
    if len(models) > 1:
        raise UserError(f"{path} holds several models: {list_some(models)}. Name one of them.")
    if not models:
        return path
    log.info("Reading %s, the only model in %s.", models[0], path)
    return models[0]


def _holds_model(path: Path) -> bool:
    return any(os.path.lexists(path / file) for file in MODEL_MARKERS)


def _encoder_subfolder(folder: HFFolder) -> str:
    """Before version 2, sentence-transformers saved its first module, the encoder, in a subfolder."""
    modules = read_module_list(folder)
    first = modules[0]["path"] if modules else ""
    return first if re.fullmatch(r"0_[\w-]+", first) else ""


def read_module_list(folder: HFFolder) -> list[dict[str, Any]]:
    """The modules of a sentence-transformers model. Each has a `type` and a `path`."""
    files = folder.find(MODULE_LIST, within=folder.root)
    if not files:
        return []
    folder.fetch(files)
    modules = read_json_value(files[0])
    try:
        return [module | {key: str(module[key]) for key in ("type", "path")} for module in modules]
    except (TypeError, KeyError) as error:
        raise UserError(f"{files[0]} isn't a list of modules ({error!r}). {COPY_AGAIN}") from None


def model_types_of_classes(config: HFConfig) -> list[str]:
    """The model types of the config's `architectures`, such as `roberta` for RobertaForMaskedLM."""
    from transformers.models.auto.configuration_auto import config_class_to_model_type

    models = (re.sub(r"(For[A-Z]\w*|(LMHead)?Model)$", "", str(name)) for name in config.get("architectures") or ())
    return list(filter(None, (config_class_to_model_type(f"{model}Config") for model in models)))


def _open_on_hub(name: str) -> HFFolder:
    """Files are fetched one by one, since `snapshot_download` fails on some mirrors, and offline on a partial cache."""
    from huggingface_hub import list_repo_files, try_to_load_from_cache

    try:
        files = list_repo_files(name)
    except Exception as error:  # its HTTP client's errors have no base class in common with the Hub's
        problem = f"{name} is not a folder, and can't be downloaded from the Hub. ({first_line(error)})"
    else:
        first = next((file for file in MODEL_MARKERS if file in files), "config.json")
        return HFFolder(name, _download(name, first).parent, hub_files=files)
    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # the Hub allows no such name
        config = None
    if not isinstance(config, str):
        raise UserError(problem)
    if not Path(config).with_name(CARD_FILE).is_file():
        log.warning(
            f"The Hub can't be reached, and the cache has no model card for {name}, so the result may lack the licence "
            "and the sentence-transformers files. To fetch them, run this once online."
        )
    return HFFolder(name, Path(config).parent)


def _download(name: str, file: str, commit: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=commit))
    except Exception as error:
        raise UserError(f"The {file} of {name} can't be downloaded from the Hub. ({first_line(error)})") from None
