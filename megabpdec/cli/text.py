"""Commands that turn text into tokenizers and datasets."""

import json
import os
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megabpdec.cli.output import JsonFlag, print_facts
from megabpdec.cores import available_cores
from megabpdec.files import atomic, require_vacant
from megabpdec.text.options import Format, Kind, Reading, Unit

if TYPE_CHECKING:
    from megabpdec.text.encode import Tally

commands = typer.Typer()

Texts = Annotated[list[str], typer.Argument(metavar="TEXT...", help="Files, folders, globs, or - for standard input.")]
FormatOption = Annotated[Format | None, typer.Option(help="The format, where file names don't tell it.")]
KeyOption = Annotated[
    str, typer.Option("--json-key", "--column", help="The JSON key or table column that holds the text.")
]
DocumentsOption = Annotated[
    Unit | None,
    typer.Option(help="In plain text, a document is a line (the default), a block between blank lines, or a file."),
]
EncodingOption = Annotated[str, typer.Option(help="The encoding of files without a byte-order mark.")]
SkipBadFlag = Annotated[bool, typer.Option("--skip-bad", help="Skip and count bad records instead of stopping.")]
PrefixOption = Annotated[
    Path, typer.Option("--output", metavar="PREFIX", help="Writes PREFIX.bin, PREFIX.idx and PREFIX.json.")
]
OverwriteFlag = Annotated[bool, typer.Option("--overwrite", help="Replace a dataset at PREFIX.")]


@commands.command()
def tokenizer(
    texts: Texts,
    kind: Annotated[Kind, typer.Option(help="bpe is byte-level; sentencepiece is a unigram model.")],
    vocab_size: Annotated[int, typer.Option(min=1, help="The total, with special tokens and sentinels.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the tokenizer.")],
    sentinels: Annotated[int, typer.Option(min=0, help="How many <extra_id_k> tokens to reserve.")] = 0,
    lowercase: Annotated[bool, typer.Option("--lowercase", help="Fold upper case to lower.")] = False,
    strip_accents: Annotated[bool, typer.Option("--strip-accents", help="Remove accents.")] = False,
    sample_mb: Annotated[float, typer.Option(min=0.01, help="The most text to learn from, in MB.")] = 100,
    seed: Annotated[int, typer.Option(help="Chooses the sample.")] = 0,
    format: FormatOption = None,
    key: KeyOption = "text",
    documents: DocumentsOption = None,
    encoding: EncodingOption = "utf-8",
    skip_bad: SkipBadFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a tokenizer on a sample of the text.

    \b
    Example:
      megabpdec tokenizer corpus/ --kind wordpiece --vocab-size 32768 --output tokenizer
    """
    from megabpdec.text.corpus import Corpus
    from megabpdec.text.progress import note
    from megabpdec.text.sample import draw_sample, measure_fit
    from megabpdec.text.sources import find_sources
    from megabpdec.text.train_tokenizer import Recipe, train_tokenizer

    require_vacant(output)
    corpus = Corpus(find_sources(texts), Reading(format, key, documents, encoding, skip_bad))
    sample = draw_sample(corpus, int(sample_mb * 1e6), seed)
    passages = sample.whole.passages()
    sample_bytes = sum(len(passage.encode()) for passage in passages)
    note(f"Training on {sample_bytes:,} bytes of text.")
    trained = train_tokenizer(passages, Recipe(kind, vocab_size, sentinels, lowercase, strip_accents), str(output))
    with atomic(output) as draft:
        trained.save(draft)
    if trained.vocab_size < vocab_size:
        note(f"The text yields only {trained.vocab_size:,} of the {vocab_size:,} entries asked for.")

    facts = {
        "tokenizer": str(output),
        "vocab_size": trained.vocab_size,
        "read_as": sorted(sample.read_as),
        "documents": sample.documents,
        "skipped": dict(sample.skipped),
        "sample_bytes": sample_bytes,
    }
    fits = {source: measure_fit(trained, kept.passages()) for source, kept in sample.by_source.items()}
    if as_json:
        print(json.dumps(facts | {"sources": fits}))
        return
    _print_summary(facts)
    print("\ntokens per word  unknown  source")
    for source, fit in fits.items():
        print(f"{fit['tokens_per_word']:15.2f}  {fit['unknown_rate']:7.3%}  {source}")


@commands.command()
def preprocess(
    texts: Texts,
    tokenizer: Annotated[
        str, typer.Option(metavar="NAME_OR_DIR", help="A tokenizer's folder, file or Hugging Face name.")
    ],
    output: PrefixOption,
    key: KeyOption = "text",
    split_sentences: Annotated[
        bool, typer.Option("--split-sentences", help="Store each sentence as a sequence.")
    ] = False,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes. By default, one per core.")] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Write only part I of N, counted from 0, for `merge`.")
    ] = None,
    format: FormatOption = None,
    documents: DocumentsOption = None,
    encoding: EncodingOption = "utf-8",
    skip_bad: SkipBadFlag = False,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Tokenize text into a dataset in Megatron's format. Run it again to resume.

    \b
    Examples:
      megabpdec preprocess corpus/ --tokenizer tokenizer --output data/corpus
      mpirun -n 8 megabpdec preprocess corpus/ --tokenizer tokenizer --output data/corpus
    """
    from megabpdec.data.tokenizer import load_tokenizer
    from megabpdec.text.corpus import Corpus, parse_shard
    from megabpdec.text.outputs import shard_prefix
    from megabpdec.text.preprocess import Job, preprocess, preprocess_shard
    from megabpdec.text.progress import note
    from megabpdec.text.ranks import join_ranks
    from megabpdec.text.sources import find_sources

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # --workers alone decides how many cores are used
    ranks = None if shard else join_ranks()
    cores = ranks.cores_each() if ranks else len(available_cores())
    with ranks.together() if ranks else nullcontext():
        reading = Reading(format, key, documents, encoding, skip_bad)
        corpus = Corpus(find_sources(texts), reading, parse_shard(shard or "0/1"))
        job = Job(corpus, load_tokenizer(tokenizer), split_sentences, workers or cores)
    if ranks is None or ranks.is_first:
        for assumption in job.tokenizer.assumptions:
            note(assumption)

    if ranks:
        tally = ranks.preprocess(job, output, overwrite)
    elif shard:
        output = shard_prefix(output, corpus.shard)
        tally = preprocess_shard(job, output, overwrite)
    else:
        tally = preprocess(job, output, overwrite)
    if tally:
        _print_dataset(output, tally, as_json)


@commands.command()
def merge(
    datasets: Annotated[
        list[Path], typer.Argument(metavar="PREFIX...", help="Datasets, or the --output of a job run in shards.")
    ],
    output: PrefixOption,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Join shards, or any datasets made with one tokenizer.

    \b
    Example:
      megabpdec merge shards/corpus --output data/corpus
    """
    from megabpdec.text.merge import find_parts, merge

    tally = merge(find_parts(datasets, output), output, overwrite)
    sizes = {"documents": tally.documents, "sequences": tally.sequences, "tokens": tally.tokens}
    if tally.read_as:
        _print_dataset(output, tally, as_json)
    else:  # other tools don't record what they skipped
        print_facts({"dataset": str(output), **sizes}, as_json)


def _print_dataset(prefix: Path, tally: "Tally", as_json: bool) -> None:
    facts = {"dataset": str(prefix), **tally.to_json(), "unknown_rate": tally.unknown_tokens / max(tally.tokens, 1)}
    if as_json:
        print(json.dumps(facts))
    else:
        _print_summary(facts | {"unknown_rate": f"{facts['unknown_rate']:.3%}"})


def _print_summary(facts: dict[str, Any]) -> None:
    skipped = ", ".join(f"{count:,} {reason}" for reason, count in facts["skipped"].items())
    print_facts(facts | {"skipped": skipped or "nothing", "read_as": "; ".join(facts["read_as"]) or "nothing"})
