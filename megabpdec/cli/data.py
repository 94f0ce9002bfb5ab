"""The `tokenizer`, `preprocess` and `merge` commands."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

from megabpdec.cli.common import JsonFlag, NewFolder, examples, print_result
from megabpdec.errors import UserError
from megabpdec.preprocess import MAX_LOST, MAX_SENTINELS, MAX_VOCAB_SIZE, DocumentUnit, ReadOptions, TokenizerKind
from megabpdec.readers import Format
from megabpdec.utils.logging import fact_lines

commands = Typer()

FIT_COLUMNS = (  # JSON key, title and number format
    ("tokens_per_word", "tokens per word", ".2f"),
    ("tokens_per_word_before", "before", ".2f"),
    ("unknown_rate", "unknown", ".3%"),
    ("unknown_rate_before", " before", ".3%"),
    ("lost_rate", "lost text", ".3%"),
)

Texts = Annotated[
    list[str], Argument(metavar="TEXT", help="The raw text: files, archives, folders, globs, or - for standard input.")
]
FormatOption = Annotated[Format | None, Option(help="The input's format. Default: by each file's suffix.")]
KeyOption = Annotated[
    str, Option("--json-key", "--column", metavar="KEY", help="The JSON key or table column that holds the text.")
]
DocumentsOption = Annotated[
    DocumentUnit | None,
    Option(
        help="What one document is in plain text: a line, a block between blank lines, or a file. "
        "Default: a line, or a file in an archive of several."
    ),
]
EncodingOption = Annotated[
    str, Option(metavar="NAME", help="The text encoding. A file's byte-order mark overrides it.")
]
SkipBadFlag = Annotated[bool, Option("--skip-bad", help="Skip and count unreadable records instead of stopping.")]
MaxLostOption = Annotated[
    float,
    Option(min=0, max=1, metavar="SHARE", help="Stop if the tokenizer loses more than this share of a file's text."),
]
Prefix = Annotated[Path, Option("--output", metavar="PREFIX", help="Write PREFIX.bin, PREFIX.idx and PREFIX.json.")]
OverwriteFlag = Annotated[bool, Option("--overwrite", help="Replace the dataset at PREFIX, if megabpdec wrote it.")]


@commands.command(
    epilog=examples(
        "megabpdec tokenizer corpus/ --kind wordpiece --vocab-size 32768 --output tokenizer",
        "megabpdec tokenizer corpus/ --extend google-bert/bert-base-uncased --add 500 --output tokenizer",
    )
)
def tokenizer(
    texts: Texts,
    output: NewFolder,
    kind: Annotated[
        TokenizerKind | None,
        Option(help="WordPiece as in BERT, byte-level BPE as in RoBERTa, or SentencePiece unigram."),
    ] = None,
    vocab_size: Annotated[
        int | None,
        Option(
            min=1, max=MAX_VOCAB_SIZE, metavar="N", help="The vocabulary size, including special tokens and sentinels."
        ),
    ] = None,
    extend: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="Add words to this model's tokenizer instead of training one: a Hugging Face name, folder or run.",
        ),
    ] = None,
    add: Annotated[
        int | None, Option(min=1, max=MAX_VOCAB_SIZE, metavar="N", help="With --extend, the number of words to add.")
    ] = None,
    sentinels: Annotated[
        int,
        Option(
            min=0, max=MAX_SENTINELS, metavar="N", help="Reserve N <extra_id_k> tokens, for span corruption and CM3."
        ),
    ] = 0,
    lowercase: Annotated[bool, Option("--lowercase", help="Lowercase the text.")] = False,
    casing: Annotated[
        Literal["auto", "standard", "turkish"],
        Option(help="With --lowercase, whether I becomes i (standard) or ı (turkish). auto goes by the text."),
    ] = "auto",
    strip_accents: Annotated[bool, Option("--strip-accents", help="Remove accents from the text.")] = False,
    sample_mb: Annotated[
        float, Option(min=0.01, metavar="MB", help="Train on a random subset of at most this much text.")
    ] = 100,
    seed: Annotated[int, Option(metavar="N", help="The seed that chooses the --sample-mb subset.")] = 0,
    format: FormatOption = None,
    key: KeyOption = "text",
    documents: DocumentsOption = None,
    encoding: EncodingOption = "utf-8",
    skip_bad: SkipBadFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a tokenizer on your text, or extend a model's tokenizer."""
    options = ReadOptions(format, key, documents, encoding, skip_bad)
    if extend is not None and add is not None:
        from megabpdec.preprocess.tokenizer_extension import extend_tokenizer

        given = {"--kind": kind, "--vocab-size": vocab_size, "--sentinels": sentinels, "--lowercase": lowercase}
        given |= {"--casing": casing != "auto", "--strip-accents": strip_accents}
        refused = ", ".join(name for name, value in given.items() if value)
        if refused:
            raise UserError(f"Omit {refused}: with --extend, the model's tokenizer decides that.")
        facts = extend_tokenizer(texts, options, extend, add, output, sample_mb, seed)
    elif extend is not None or add is not None:
        raise UserError("--extend MODEL and --add N go together. Give both.")
    elif kind is None or vocab_size is None:
        raise UserError("Give --kind and --vocab-size to train a tokenizer, or --extend and --add to extend one.")
    else:
        from megabpdec.preprocess.tokenizer_training import TokenizerSpec, make_tokenizer

        spec = TokenizerSpec(kind, vocab_size, sentinels, lowercase, strip_accents, casing)
        facts = make_tokenizer(texts, options, spec, output, sample_mb, seed)
    lines = _summary({name: value for name, value in facts.items() if name != "sources"})
    print_result(facts, as_json, [*lines, "", *_fit_table(facts["sources"])])


def _fit_table(fits: dict[str, dict[str, float]]) -> Iterator[str]:
    columns = [column for column in FIT_COLUMNS if column[0] in next(iter(fits.values()))]
    yield "  ".join([*(title for _, title, _ in columns), "source"])
    for source, fit in fits.items():
        yield "  ".join([*(f"{fit[key]:{len(title)}{form}}" for key, title, form in columns), source])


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
    split_sentences: Annotated[
        bool, Option("--split-sentences", help="Store sentence boundaries, which sentence-pair tasks need.")
    ] = False,
    workers: Annotated[
        int | None, Option(min=1, metavar="N", help="The number of tokenizing processes. Default: one per core.")
    ] = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Tokenize only shard I of N, counted from 0. `merge` joins the shards.")
    ] = None,
    format: FormatOption = None,
    documents: DocumentsOption = None,
    encoding: EncodingOption = "utf-8",
    skip_bad: SkipBadFlag = False,
    max_lost: MaxLostOption = MAX_LOST,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Tokenize text into a dataset in Megatron's format. Run the same command again to resume."""
    from megabpdec.preprocess import job

    options = ReadOptions(format, key, documents, encoding, skip_bad)
    prefix, counts = job.preprocess(
        texts, options, tokenizer, output, split_sentences, workers, shard, overwrite, max_lost
    )
    if counts:
        _print_dataset(prefix, counts.to_json(), as_json)


@commands.command(epilog=examples("megabpdec merge shards/corpus --output data/corpus"))
def merge(
    datasets: Annotated[
        list[Path],
        Argument(
            metavar="PREFIX", help="The datasets to join, or the --output that was given to `preprocess --shard`."
        ),
    ],
    output: Prefix,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Join shards or other datasets into one dataset. They must share a tokenizer."""
    from megabpdec.preprocess.merge import find_parts, merge

    counts = merge(find_parts(datasets, output), output, overwrite)
    sizes = {"documents": counts.documents, "sequences": counts.sequences, "tokens": counts.tokens}
    if counts.read_as:
        _print_dataset(output, counts.to_json(), as_json)
    else:  # datasets from other tools don't record what they skipped
        print_result({"dataset": str(output), **sizes}, as_json)


def _print_dataset(prefix: Path, counts: dict[str, Any], as_json: bool) -> None:
    facts = {"dataset": str(prefix), **counts, "unknown_rate": counts["unknown_tokens"] / max(counts["tokens"], 1)}
    shown = facts | {"unknown_rate": f"{facts['unknown_rate']:.3%}"}
    del shown["characters"], shown["lost_characters"], shown["sentence_breaks"]
    facts["lost_rate"] = None  # older datasets didn't count it
    if counts["characters"]:
        facts["lost_rate"] = counts["lost_characters"] / counts["characters"]
        shown["lost_text"] = f"{facts['lost_rate']:.3%} of {counts['characters']:,} characters"
    print_result(facts, as_json, _summary(shown))


def _summary(facts: dict[str, Any]) -> Iterator[str]:
    skipped = ", ".join(f"{count:,} {reason}" for reason, count in facts["skipped"].items())
    return fact_lines(facts | {"skipped": skipped or "nothing", "read_as": "; ".join(facts["read_as"]) or "nothing"})
