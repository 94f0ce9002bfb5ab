"""The `finetune embed` job: contrastive training on pairs or triplets, into a sentence-transformers folder."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import tokenizers
import torch

from megabpdec.distributed.context import DistContext
from megabpdec.embeddings.embedder import ContrastiveSample, Embedder, TextEncoder
from megabpdec.embeddings.pairs import as_retrieval_set, read_pairs
from megabpdec.embeddings.ranking import assess_search
from megabpdec.errors import UserError
from megabpdec.finetune.job import LOCAL, origin_of
from megabpdec.finetune.models import Backbone, open_base_model
from megabpdec.finetune.results import FinetuneResult, lock_outputs, write_finetune_json, writing_output
from megabpdec.finetune.settings import DataSettings, FinetuneSettings, load_settings
from megabpdec.finetune.tasks import FinetuneTask, fixed_subset, read_splits, warn_of_unused_settings
from megabpdec.finetune.tasks.base import Splits, TaskExample, TaskHead
from megabpdec.finetune.tasks.skipping import check_bad_examples, usable
from megabpdec.finetune.tasks.split_files import find_files
from megabpdec.finetune.trials import Trials
from megabpdec.preprocess.coverage import check_lost_text

log = logging.getLogger(__name__)

# Its files are found and read as any task's are, but it has no head.
EMBED = FinetuneTask("embed", TaskHead, read_pairs, ranked_by=["ndcg_at_10"])  # type: ignore[type-abstract]
SETTINGS = (
    *("optimizer.", "run.", "train.", "embedding.", "model.dropout", "model.frozen"),
    *(f"data.{name}" for name in ("seq_len", "train_rows", "dev_rows", "text", "pair", "negative")),
    *(f"data.{name}" for name in ("skip_bad", "max_lost", "encoding", "quotes")),
)


def read_examples(files: Mapping[str, Path], data: DataSettings) -> tuple[Splits, dict[str, int]]:
    """The examples to use, and the number of bad ones that were skipped, by split."""
    splits = read_splits(EMBED, files, data)
    skipped, limits = check_bad_examples(splits, data), {"train": data.train_rows, "dev": data.dev_rows}
    splits = {split: fixed_subset(usable(examples), limits[split]) for split, examples in splits.items()}
    for split, examples in splits.items():
        if len({text for example in examples for text in example.texts[1:]}) < 2:
            raise UserError(f"Every query of {files[split]} has the same text to match. Check data.pair.")
    return splits, skipped


def check_texts(backend: tokenizers.Tokenizer, splits: Splits, files: Mapping[str, Path], data: DataSettings) -> None:
    for split, examples in splits.items():
        texts = [text for example in examples for text in example.texts]
        check_lost_text(backend, texts, str(files[split]), data.max_lost)


def check_settings(examples: Sequence[TaskExample], settings: FinetuneSettings) -> None:
    if settings.model.frozen:
        raise UserError("The task embed trains the encoder itself. Set model.frozen=false for it, or use `retrieval`.")
    settings.require_warmup_ends(sum(example.label for example in examples), EMBED.name)
    if settings.train.global_batch == 1 and all(len(example.texts) == 1 + example.label for example in examples):
        raise UserError("Pairs learn by contrast with the others in their batch. Raise train.global_batch from 1.")


def finetune_embed(
    model: str,
    data: Path,
    output: Path | None,
    overrides: Sequence[str] = (),
    dist_ctx: DistContext = LOCAL,
    with_jackknife: bool = False,
) -> FinetuneResult:
    """As `finetune`. The dev file is scored as a retrieval set."""
    with dist_ctx.sync_errors():
        settings = load_settings(overrides, {})
        warn_of_unused_settings(EMBED.name, lambda setting: setting.startswith(SETTINGS), overrides, trains=True)
    with lock_outputs(dist_ctx, output), open_base_model(model, dist_ctx) as base:
        with dist_ctx.sync_errors():
            files = find_files(EMBED, data, ["train", "dev"])
            splits, skipped = read_examples(files, settings.data)
            check_settings(splits["train"], settings)
            backbone = Backbone(base.name, base.hf_path)
            check_texts(backbone.backend, splits, files, settings.data)
            texts = TextEncoder(backbone, settings)
            texts.spec = texts.spec.as_trained(texts.seq_len)
            log.info(texts.describe("query", "document"))
            samples, dev = _samples(splits["train"], texts), as_retrieval_set(splits["dev"])
            origin = origin_of(base, files) if output and dist_ctx.is_main else {}

        def new_embedder(seed: int) -> Embedder:
            with dist_ctx.sync_errors():
                torch.manual_seed(seed)  # for a pooler that the files lack, so that all ranks and jobs save the same
                embedder = Embedder(texts, dist_ctx)
            log.info(embedder.describe(trains=True))
            return embedder

        trials = Trials(EMBED.name, base.name, settings, samples, new_embedder, lambda each: assess_search(each, dev))
        result, best = trials.run(with_jackknife)
        result = replace(result, skipped=skipped)
        if output:
            with writing_output(output, dist_ctx) as folder:
                if folder:
                    backbone.save_model(
                        best.model.encoder, folder, EMBED.name, texts.seq_len, False, "sentence-transformers"
                    )
                    best.model.write_modules(folder)
                    write_finetune_json(folder, result, origin, texts.seq_len, settings)
            log.info(f"The model is in {output}.")
    return result


def _samples(examples: Sequence[TaskExample], texts: TextEncoder) -> list[ContrastiveSample]:
    """One for each positive. A text is tokenized once, however many rows it is in."""
    queries = list(dict.fromkeys(example.texts[0] for example in examples))
    documents = list(dict.fromkeys(text for example in examples for text in example.texts[1:]))
    query_tokens = dict(zip(queries, texts(queries, "query"), strict=True))
    numbers, document_tokens = {text: number for number, text in enumerate(documents)}, texts(documents, "document")
    matches = {query: {numbers[query]} if query in numbers else set() for query in queries}  # a text matches itself
    samples = []
    for example in examples:
        query, of_row = example.texts[0], [numbers[text] for text in example.texts[1:]]
        for positive in of_row[: example.label]:
            matches[query].add(positive)
            chosen = {number: document_tokens[number] for number in [positive, *of_row[example.label :]]}
            samples.append(ContrastiveSample(query_tokens[query], chosen, matches[query]))
    return samples
