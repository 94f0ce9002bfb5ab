"""Commands that turn text into tokenizers and datasets."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from megabpdec.cli.common import JsonFlag, NewFolder, examples, print_result
from megabpdec.preprocess import MAX_SENTINELS, MAX_VOCAB_SIZE, Format, Kind, ReadOptions, Unit
from megabpdec.utils.logging import fact_lines

if TYPE_CHECKING:
    from megabpdec.preprocess.encode import Tally

commands = Typer()

Texts = Annotated[list[str], Argument(metavar="TEXT", help="Files, folders, globs, or - for standard input.")]
FormatOption = Annotated[Format | None, Option(help="The format, where file names don't tell it.")]
KeyOption = Annotated[
    str, Option("--json-key", "--column", metavar="KEY", help="The JSON key or table column that holds the text.")
]
DocumentsOption = Annotated[
    Unit | None,
    Option(help="In plain text, a document is a line (the default), a block between blank lines, or a file."),
]
EncodingOption = Annotated[str, Option(metavar="NAME", help="The encoding of files without a byte-order mark.")]
SkipBadFlag = Annotated[bool, Option("--skip-bad", help="Skip and count bad records instead of stopping.")]
Prefix = Annotated[Path, Option("--output", metavar="PREFIX", help="Writes PREFIX.bin, PREFIX.idx and PREFIX.json.")]
OverwriteFlag = Annotated[bool, Option("--overwrite", help="Replace a dataset that megabpdec wrote at PREFIX.")]


@commands.command(epilog=examples("megabpdec tokenizer corpus/ --kind wordpiece --vocab-size 32768 --output tokenizer"))
def tokenizer(
    texts: Texts,
    kind: Annotated[Kind, Option(help="bpe is byte-level; sentencepiece is a unigram model.")],
    vocab_size: Annotated[
        int, Option(min=1, max=MAX_VOCAB_SIZE, metavar="N", help="The total, with special tokens and sentinels.")
    ],
    output: NewFolder,
    sentinels: Annotated[
        int, Option(min=0, max=MAX_SENTINELS, metavar="N", help="How many <extra_id_k> tokens to reserve.")
    ] = 0,
    lowercase: Annotated[bool, Option("--lowercase", help="Fold upper case to lower.")] = False,
    strip_accents: Annotated[bool, Option("--strip-accents", help="Remove accents.")] = False,
    sample_mb: Annotated[float, Option(min=0.01, metavar="MB", help="The most text to learn from.")] = 100,
    seed: Annotated[int, Option(metavar="N", help="Chooses the sample.")] = 0,
    format: FormatOption = None,
    key: KeyOption = "text",
    documents: DocumentsOption = None,
    encoding: EncodingOption = "utf-8",
    skip_bad: SkipBadFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a tokenizer on a sample of the text."""
    from megabpdec.preprocess.job import make_tokenizer
    from megabpdec.preprocess.tokenizer_training import Recipe

    reading = ReadOptions(format, key, documents, encoding, skip_bad)
    recipe = Recipe(kind, vocab_size, sentinels, lowercase, strip_accents)
    facts = make_tokenizer(texts, reading, recipe, output, sample_mb, seed)
    lines = [*_summary({name: value for name, value in facts.items() if name != "sources"})]
    lines.append("\ntokens per word  unknown  source")
    for source, fit in facts["sources"].items():
        lines.append(f"{fit['tokens_per_word']:15.2f}  {fit['unknown_rate']:7.3%}  {source}")
    print_result(facts, as_json, lines)


@commands.command(
    epilog=examples(
        "megabpdec preprocess corpus/ --tokenizer tokenizer --output data/corpus",
        "mpirun -n 8 megabpdec preprocess corpus/ --tokenizer tokenizer --output data/corpus",
    )
)
def preprocess(
    texts: Texts,
    tokenizer: Annotated[str, Option(metavar="NAME_OR_DIR", help="A tokenizer's folder, file or Hugging Face name.")],
    output: Prefix,
    key: KeyOption = "text",
    split_sentences: Annotated[bool, Option("--split-sentences", help="Store each sentence as a sequence.")] = False,
    workers: Annotated[int | None, Option(min=1, metavar="N", help="Processes. By default one for each core.")] = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Write only part I of N, counted from 0, for `merge`.")
    ] = None,
    format: FormatOption = None,
    documents: DocumentsOption = None,
    encoding: EncodingOption = "utf-8",
    skip_bad: SkipBadFlag = False,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Tokenize text into a dataset in Megatron's format. Running the same command again resumes."""
    from megabpdec.preprocess.job import make_dataset

    reading = ReadOptions(format, key, documents, encoding, skip_bad)
    prefix, tally = make_dataset(texts, reading, tokenizer, output, split_sentences, workers, shard, overwrite)
    if tally:
        _print_dataset(prefix, tally, as_json)


@commands.command(epilog=examples("megabpdec merge shards/corpus --output data/corpus"))
def merge(
    datasets: Annotated[
        list[Path], Argument(metavar="PREFIX", help="Datasets, or the --output of a job run in shards.")
    ],
    output: Prefix,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Join shards, or any datasets made with one tokenizer."""
    from megabpdec.preprocess.merge import find_parts, merge

    tally = merge(find_parts(datasets, output), output, overwrite)
    sizes = {"documents": tally.documents, "sequences": tally.sequences, "tokens": tally.tokens}
    if tally.read_as:
        _print_dataset(output, tally, as_json)
    else:  # other tools don't record what they skipped
        print_result({"dataset": str(output), **sizes}, as_json)


def _print_dataset(prefix: Path, tally: "Tally", as_json: bool) -> None:
    facts = {"dataset": str(prefix), **tally.to_json(), "unknown_rate": tally.unknown_tokens / max(tally.tokens, 1)}
    print_result(facts, as_json, _summary(facts | {"unknown_rate": f"{facts['unknown_rate']:.3%}"}))


def _summary(facts: dict[str, Any]) -> Iterator[str]:
    skipped = ", ".join(f"{count:,} {reason}" for reason, count in facts["skipped"].items())
    return fact_lines(facts | {"skipped": skipped or "nothing", "read_as": "; ".join(facts["read_as"]) or "nothing"})
