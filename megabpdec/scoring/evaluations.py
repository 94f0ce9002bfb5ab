"""The tasks that score an encoder as it is, with no training: `similarity`, `retrieval`, `embed` and `mlm`."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
import tokenizers

from megabpdec.distributed.context import DistContext
from megabpdec.embeddings import contrastive
from megabpdec.embeddings.beir import find_beir_files, read_beir
from megabpdec.embeddings.embedder import Embedder, TextEncoder
from megabpdec.embeddings.model import similarities
from megabpdec.embeddings.pairs import as_retrieval_set
from megabpdec.embeddings.ranking import RetrievalSet, assess_search
from megabpdec.embeddings.spec import Role
from megabpdec.errors import UserError
from megabpdec.finetune.job import LOCAL
from megabpdec.finetune.labels import read_scored_pairs
from megabpdec.finetune.models import Backbone, open_base_model
from megabpdec.finetune.results import Assessment
from megabpdec.finetune.settings import FinetuneSettings, load_settings
from megabpdec.finetune.tasks import TASKS, FinetuneTask, fixed_subset, warn_of_unused_settings
from megabpdec.finetune.tasks.cells import number_parser
from megabpdec.finetune.tasks.classification import RegressionHead
from megabpdec.finetune.tasks.skipping import labelled
from megabpdec.finetune.tasks.split_files import find_files, task_folder
from megabpdec.finetune.tasks.tables import TableReader
from megabpdec.preprocess.corpus import Corpus
from megabpdec.preprocess.coverage import MAX_CHECKED, check_lost_text
from megabpdec.preprocess.sources import find_sources
from megabpdec.scoring.mlm import assess_mlm, documents_of, read_options
from megabpdec.utils.jackknife import folds_of, jackknife

log = logging.getLogger(__name__)

COMMON_SETTINGS = (
    *("train.micro_batch", "train.precision"),
    *("data.seq_len", "data.dev_rows", "data.max_lost", "data.encoding"),
)


class Evaluation(ABC):
    """Making one reads and checks the task's files."""

    metric: ClassVar[str]  # the one that is the task's `score`
    own_settings: ClassVar[tuple[str, ...]]  # the starts of their names, besides `COMMON_SETTINGS`

    def __init__(self, files: Mapping[str, Path], settings: FinetuneSettings) -> None:
        self.files, self.settings = files, settings
        self.skipped = 0  # the bad examples
        self.texts = self._read()

    @classmethod
    def uses(cls, setting: str) -> bool:
        return setting.startswith(COMMON_SETTINGS + cls.own_settings)

    @classmethod
    @abstractmethod
    def find_files(cls, data: Path, settings: FinetuneSettings) -> dict[str, Path]: ...

    @abstractmethod
    def _read(self) -> list[str]:
        """Returns the texts, or some of them, to check a tokenizer with."""

    @abstractmethod
    def assess(self, backbone: Backbone, dist_ctx: DistContext) -> Assessment: ...

    def check_tokenizer(self, tokenizer: tokenizers.Tokenizer) -> None:
        check_lost_text(tokenizer, self.texts, str(next(iter(self.files.values()))), self.settings.data.max_lost)

    def _embedder(self, backbone: Backbone, dist_ctx: DistContext, *roles: Role) -> Embedder:
        with dist_ctx.sync_errors():
            texts = TextEncoder(backbone, self.settings)
            log.info(texts.describe(*roles))
            embedder = Embedder(texts, dist_ctx)
        log.info(embedder.describe(trains=False))
        return embedder


class Similarity(Evaluation):
    """How well the similarities of pairs of texts follow people's scores."""

    TASK = FinetuneTask("similarity", RegressionHead, TableReader(number_parser, needs_pair=True))
    metric = "spearman"
    own_settings = (
        *("embedding.pooling", "embedding.query_prompt", "data.text", "data.pair", "data.label"),
        *("data.placeholders", "data.skip_bad", "data.quotes", "data.decimal"),
    )

    @classmethod
    def find_files(cls, data: Path, settings: FinetuneSettings) -> dict[str, Path]:
        named = data.is_dir() and (task_folder(cls.TASK, data) or task_folder(TASKS["stsb"], data))
        return find_files(cls.TASK, named or data, ["dev"])

    def _read(self) -> list[str]:
        self._head, splits, skipped = read_scored_pairs(self.TASK, self.files, self.settings)
        self._pairs = fixed_subset(labelled(splits["dev"]), self.settings.data.dev_rows)
        self.skipped = sum(skipped.values())
        if len({pair.label for pair in self._pairs}) < 2:
            raise UserError(
                f"All the pairs of {self.files['dev']} have one score, so nothing can be ranked. Check data.label."
            )
        return list(dict.fromkeys(text for pair in self._pairs for text in pair.texts))

    def assess(self, backbone: Backbone, dist_ctx: DistContext) -> Assessment:
        role: Role = "query" if self.settings.embedding.query_prompt else "any"
        embedder, rows = self._embedder(backbone, dist_ctx, role), {text: row for row, text in enumerate(self.texts)}
        with dist_ctx.sync_errors():
            tokens = embedder.tokenize(self.texts, role)
        vectors = embedder.embed_on_all_ranks(tokens)
        first, second = (vectors[[rows[pair.texts[side]] for pair in self._pairs], None] for side in (0, 1))
        found = similarities(embedder.model.spec.similarity, first, second).flatten().double().cpu().numpy()
        labels, folds = np.array([pair.label for pair in self._pairs]), folds_of(len(found))

        def scores_without(fold: int | None) -> dict[str, float]:
            return self._head.scores(labels[folds != fold].tolist(), found[folds != fold].tolist())

        scores = scores_without(None)
        left_out = partial(jackknife, len(found), lambda fold: scores_without(fold)[self.metric])
        return Assessment(scores[self.metric], scores, {"examples": len(found)}, left_out)


class Retrieval(Evaluation):
    metric = "ndcg_at_10"
    own_settings: ClassVar[tuple[str, ...]] = ("embedding.", "data.split", "data.quotes")

    @classmethod
    def find_files(cls, data: Path, settings: FinetuneSettings) -> dict[str, Path]:
        return find_beir_files(data / "retrieval" if (data / "retrieval").is_dir() else data, settings.data)

    def _read(self) -> list[str]:
        self._data = self._read_set()
        return [*self._data.queries.values(), *self._data.relevant.values()]

    def _read_set(self) -> RetrievalSet:
        return read_beir(dict(self.files), self.settings.data)

    def assess(self, backbone: Backbone, dist_ctx: DistContext) -> Assessment:
        return assess_search(self._embedder(backbone, dist_ctx, "query", "document"), self._data)


class PairRetrieval(Retrieval):
    """The dev file of `finetune embed`."""

    own_settings = contrastive.SETTINGS

    @classmethod
    def find_files(cls, data: Path, settings: FinetuneSettings) -> dict[str, Path]:
        return find_files(contrastive.EMBED, data, ["dev"])

    def _read_set(self) -> RetrievalSet:
        splits, skipped = contrastive.read_examples(self.files, self.settings.data)
        self.skipped = sum(skipped.values())
        return as_retrieval_set(splits["dev"])


class MaskedLM(Evaluation):
    metric = "bits_per_byte"
    own_settings = ("data.text", "data.skip_bad")

    @classmethod
    def find_files(cls, data: Path, settings: FinetuneSettings) -> dict[str, Path]:
        sources = find_sources([str(data / "mlm" if (data / "mlm").is_dir() else data)])
        if any(source.size is None for source in sources):
            raise UserError("The text is read twice, so it can't come from a pipe. Save it to a file.")
        return {f"text {number}": Path(source.name) for number, source in enumerate(sources)}

    def _read(self) -> list[str]:
        sources = find_sources(list(map(str, self.files.values())), warn=False)
        self._documents = partial(
            documents_of, Corpus(sources, read_options(self.settings)), self.settings.data.dev_rows
        )
        self._count, texts, size, skipped = 0, [], 0, Counter[str]()
        for document in self._documents(skipped):
            self._count += 1
            if size < MAX_CHECKED:
                texts.append(document[:MAX_CHECKED])
                size += len(document)
        if not self._count:
            raise UserError(f"{sources[0]} holds no text.")
        if skipped:
            log.info("Skipped records: %s.", ", ".join(f"{count:,} {reason}" for reason, count in skipped.items()))
        return texts

    def assess(self, backbone: Backbone, dist_ctx: DistContext) -> Assessment:
        return assess_mlm(backbone, self._documents(Counter()), self._count, self.settings, dist_ctx)


EVALUATIONS: dict[str, type[Evaluation]] = {
    "similarity": Similarity,
    "retrieval": Retrieval,
    "embed": PairRetrieval,
    "mlm": MaskedLM,
}


def evaluate_encoder(
    name: str, model: str, data: Path, overrides: Sequence[str] = (), dist_ctx: DistContext = LOCAL
) -> Assessment:
    """The `evaluate` job for these tasks. `model` may also be a run or a checkpoint. All ranks get the result."""
    with dist_ctx.sync_errors():
        kind, settings = EVALUATIONS[name], load_settings(overrides, {})
        warn_of_unused_settings(name, kind.uses, overrides, trains=False)
        evaluation = kind(kind.find_files(data, settings), settings)
    with open_base_model(model, dist_ctx) as base:
        with dist_ctx.sync_errors():
            backbone = Backbone(base.name, base.hf_path)
            evaluation.check_tokenizer(backbone.backend)
        found = evaluation.assess(backbone, dist_ctx)
    return found._replace(counts=found.counts | {"skipped": evaluation.skipped}) if evaluation.skipped else found
