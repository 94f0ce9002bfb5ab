"""The `tokenizer` and `preprocess` jobs, from the command's arguments to its summary."""

import logging
import math
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from megabpdec.cores import available_cores
from megabpdec.data.tokenizer import load_tokenizer
from megabpdec.errors import UserError
from megabpdec.files import atomic, require_vacant
from megabpdec.text.corpus import TextFiles, parse_shard
from megabpdec.text.encode import Tally
from megabpdec.text.options import ReadOptions
from megabpdec.text.outputs import shard_prefix
from megabpdec.text.preprocess import Job, preprocess, preprocess_shard
from megabpdec.text.ranks import join_ranks
from megabpdec.text.sample import draw_sample, measure_fit
from megabpdec.text.sources import find_sources
from megabpdec.text.train_tokenizer import Recipe, train_tokenizer

log = logging.getLogger(__name__)

ALLOWED_WORKERS = 64  # on any machine, so that a command can be moved to a smaller one


def make_tokenizer(
    texts: list[str], reading: ReadOptions, recipe: Recipe, output: Path, sample_mb: float, seed: int
) -> dict[str, Any]:
    require_vacant(output)
    if not math.isfinite(capacity := sample_mb * 1e6):
        raise UserError(f"--sample-mb {sample_mb} is not a size. Give one that fits in memory, such as 100.")
    if recipe.sentinels >= recipe.vocab_size:  # before the corpus is read
        raise UserError(f"--sentinels {recipe.sentinels} leaves no room for text in --vocab-size {recipe.vocab_size}.")
    sample = draw_sample(TextFiles(find_sources(texts), reading), int(capacity), seed)
    passages = sample.whole.passages()
    sample_bytes = sum(len(passage.encode()) for passage in passages)
    log.info(f"Training on {sample_bytes:,} bytes of text.")
    trained = train_tokenizer(passages, recipe, str(output))
    with atomic(output) as draft:
        trained.save(draft)
    if trained.vocab_size < recipe.vocab_size:
        log.warning(f"The text yields only {trained.vocab_size:,} of the {recipe.vocab_size:,} entries asked for.")
    return {
        "tokenizer": str(output),
        "vocab_size": trained.vocab_size,
        "read_as": sorted(sample.read_as),
        "documents": sample.documents,
        "skipped": dict(sample.skipped),
        "sample_bytes": sample_bytes,
        "sources": {source: measure_fit(trained, kept.passages()) for source, kept in sample.by_source.items()},
    }


def make_dataset(
    texts: list[str],
    reading: ReadOptions,
    tokenizer: str,
    output: Path,
    split_sentences: bool,
    workers: int | None,
    shard: str | None,
    overwrite: bool,
) -> tuple[Path, Tally | None]:
    """The prefix that was written, and its counts. Of several MPI ranks, only the first gets them."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # `workers` alone decides how many cores are used
    ranks = None if shard else join_ranks()
    cores = ranks.cores_each() if ranks else len(available_cores())
    with ranks.together() if ranks else nullcontext():
        if workers and workers > (limit := max(ALLOWED_WORKERS, 2 * len(available_cores()))):
            raise UserError(f"--workers {workers} is too many for {cores} cores. Give at most {limit}, or omit it.")
        corpus = TextFiles(find_sources(texts), reading, parse_shard(shard or "0/1"))
        job = Job(corpus, load_tokenizer(tokenizer), split_sentences, workers or cores)
    if ranks is None or ranks.is_first:
        for assumption in job.tokenizer.assumptions:
            log.warning("%s", assumption)

    if ranks:
        return output, ranks.preprocess(job, output, overwrite)
    if shard:
        output = shard_prefix(output, corpus.shard)
        return output, preprocess_shard(job, output, overwrite)
    return output, preprocess(job, output, overwrite)
