"""Runs benchmark suites on a workload: the user's settings, with synthetic data unless they name a dataset."""

import gc
import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch

from megabpdec.bench import SUITES
from megabpdec.bench.results import Report, add_results, describe_machine, error_row, new_report, save_report
from megabpdec.config import Config, load_config
from megabpdec.convert.sources import open_init_from
from megabpdec.data.indexed_dataset import dataset_file
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.data.tokenizer_formats import BERT_ROLES
from megabpdec.distributed.context import DistContext, init_distributed
from megabpdec.distributed.parallel_dims import check_parallel_dims
from megabpdec.engine.hardware import AttentionKernel, choose_compilation, choose_kernel, choose_precision
from megabpdec.errors import UserError
from megabpdec.model.families import FAMILIES, Family, choose_hf_type
from megabpdec.model.layers import DTYPES
from megabpdec.objectives.batch import Batch, Capacity
from megabpdec.preprocess.writer import write_dataset
from megabpdec.training.attention_tiles import with_fastest_tiles
from megabpdec.training.dataloader import ALIGNMENT
from megabpdec.training.setup import REQUIRED, Run, prepare
from megabpdec.training.trainer import Trainer
from megabpdec.utils.resources import keep_freed_memory

log = logging.getLogger(__name__)

ALIGNED = Capacity(multiple=ALIGNMENT)
STEADY = ("phases=null", "train.initial_batch=0")  # a benchmark times one kind of step
SYNTHETIC_SENTINELS = 100
SYNTHETIC_TOKENS = 1 << 19
SENTENCE_LENGTH = 25  # tokens


@dataclass(frozen=True)
class Workload:
    """The options of `megabpdec bench`, and what a suite builds from them."""

    preset: str
    overrides: list[str]
    folder: Path  # for scratch files
    dist_ctx: DistContext
    turns: int = 5
    warm_ups: int = 2  # compilers see a second shape, and optimizers make their state
    sides: tuple[str, ...] = ("ours",)
    peer_batch: int | None = None

    @cached_property
    def config(self) -> Config:
        return self._load_config()

    @property
    def device(self) -> torch.device:
        return self.dist_ctx.device

    @property
    def precision(self) -> str:
        return choose_precision(self.config.train.precision, self.device)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def run(self, *extra_overrides: str) -> Run:
        """A prepared training run with these settings, on synthetic data if they name none."""
        config = self._load_config(*extra_overrides)
        if not config.data.train:
            is_ragged = config.data.format == "doc-sentences"
            prefix = self.folder / f"text-{config.data.seq_len}-{config.data.format}"
            if not dataset_file(prefix, ".idx").exists():
                write_synthetic_dataset(prefix, self._tokenizer, config.data.seq_len, is_ragged)
            config = config.updated("data", train=[str(prefix)])
        return prepare(config, self.dist_ctx)

    def longer_runs(self, factors: Sequence[int]) -> list[Run]:
        """Runs of one model at multiples of `data.seq_len`. Each step is one micro-batch of equally many tokens."""
        seq_len, max_factor = self.config.data.seq_len, max(factors)
        min_batch_size = max(1, len(micro_batch_samples(self.run())) // max_factor)

        def run_at(factor: int) -> Run:
            batch_size = min_batch_size * max_factor // factor
            lengths = f"data.seq_len={seq_len * factor}", f"model.max_positions={seq_len * max_factor}"
            return self.run(*lengths, f"train.global_batch={batch_size}", f"train.micro_batch={batch_size}")

        return [run_at(factor) for factor in factors]

    def kernel(self, run: Run) -> AttentionKernel:
        model, head_size = run.config.model, run.architecture.head_size
        features = bool(run.architecture.window), run.architecture.relative_terms
        kernel = choose_kernel(model.kernels, self.device, head_size, self.precision, model.dropout, *features)
        return with_fastest_tiles(kernel, run, self.precision, self.device)

    def compiles(self, run: Run) -> bool:
        config = run.config
        return choose_compilation(config.train.compile, config.parallel.zero, self.device, self.kernel(run)).is_on

    def trainer(self, run: Run) -> Trainer:
        return Trainer(run, self.dist_ctx, self.precision, self.kernel(run))

    def _load_config(self, *extra_overrides: str) -> Config:
        """The micro-batch size has the CPU's default: what `auto` chooses for us on a GPU would not fit for a peer."""
        config = load_config(self.preset, [*STEADY, *self.overrides, *extra_overrides])
        return config.updated("train", micro_batch=config.train.micro_batch_on(gpu=False))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """That of the synthetic data."""
        model, name = self.config.model, self.config.data.tokenizer
        if name:
            return load_tokenizer(name)
        source = None if model.init_from == REQUIRED else open_init_from(model, self.dist_ctx)
        if source and source.tokenizer:
            return source.tokenizer
        return make_synthetic_tokenizer(self.folder / "tokenizer", FAMILIES[choose_hf_type(model)])


def run_suites(suites: list[str], preset: str, overrides: list[str], output: Path | None, **options: Any) -> Report:
    """The `bench` command. `options` are fields of `Workload`."""
    with tempfile.TemporaryDirectory() as folder, init_distributed() as dist_ctx:
        if dist_ctx.world_size > 1:
            raise UserError("bench times one device. Start it without a launcher.")
        workload = Workload(preset, overrides, Path(folder), dist_ctx, **options)
        run = workload.run()  # a mistake in the settings is refused once, not by each suite
        check_parallel_dims(run.config.parallel, run.architecture, dist_ctx.world_size)
        if not run.config.objective.is_masked_lm:
            _check_suites_for_objective(suites)
        if "window" in suites and not run.architecture.window:
            raise UserError("`bench window` needs a local layer. Add --config modernbert-base, or set model.window.")
        if "relative" in suites and not run.architecture.relative_terms:
            raise UserError(
                "`bench relative` needs relative terms. Add --config deberta-v3-base-mlm, or set model.relative_terms."
            )
        settings = {
            "config": " ".join([preset, *overrides]),
            "text": workload.config.data.train or "synthetic",
            "vocabulary": run.architecture.vocab_size,
            "length": run.config.data.seq_len,
            "step_rows": run.config.train.global_batch,
            "micro_batch_rows": len(micro_batch_samples(run)),
            "dropout": run.config.model.dropout,
            "precision": workload.precision,
            "turns": workload.turns,
        }
        # Attention's tiles are autotuned now, before the sides' processes share the GPU.
        if dist_ctx.device.type == "cuda" and suites != ["masking"]:
            tiles = workload.kernel(run).tiles
            if tiles:
                settings["attention_tiles"] = tiles
        report = new_report("bench", machine=describe_machine(), settings=settings)
        save_report(report, output)  # a path that can't be written is refused before the work
        keep_freed_memory()  # as training does; the peers that run in this process gain as much
        for suite in suites:
            log.info("suite: %s", suite)
            module, function = SUITES[suite]
            try:
                rows = getattr(import_module(f"megabpdec.bench.{module}"), function)(workload)
            except Exception as error:
                rows = [error_row(error)]
            add_results(report, suite, rows, output)
            torch.compiler.reset()  # or one suite's shapes would make the next one's code dynamic
            gc.collect()
        return report


def _check_suites_for_objective(suites: list[str]) -> None:
    """For an objective other than masked language modelling, which is all that the peers implement."""
    for suite in suites:
        if suite in ("attention", "window", "relative", "pointwise"):
            raise UserError(f"`bench {suite}` supports only masked LM. Remove the objective's settings.")
    if {"training", "masking", "memory"} & set(suites):
        log.warning("Every side but `ours` does masked language modelling, whatever the objective.")


def micro_batch_samples(run: Run, index: int = 0) -> range:
    """The sample numbers of the run's micro-batch with this index."""
    train = run.config.train
    if not isinstance(train.micro_batch, int):
        raise UserError("Every side of a benchmark takes the same micro-batch. Set train.micro_batch to a number.")
    size = min(train.micro_batch, train.global_batch)
    return range(index * size, (index + 1) * size)


def build_batch(run: Run, samples: range, capacity: Capacity = ALIGNED) -> Batch:
    return run.objective(run.train_data.read(np.array(samples)), capacity)


def make_synthetic_tokenizer(folder: Path, family: Family = FAMILIES["bert"]) -> Tokenizer:
    """A WordPiece tokenizer of the family's usual size, in which one piece in five continues a word, as in BERT's.

    Special tokens come last, so that a file of zeros is ordinary text.
    """
    added = [*(f"<extra_id_{index}>" for index in range(SYNTHETIC_SENTINELS)), *BERT_ROLES.values()]
    pieces = [f"{'##' * (index % 5 == 4)}{index}" for index in range(family.usual_vocab_size - len(added))]
    pieces += added
    if family.positions_follow_pad:  # RoBERTa and MPNet pad with the id 1, and count positions from there
        pieces.insert(1, pieces.pop(pieces.index(BERT_ROLES["pad_token"])))
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token=BERT_ROLES["unk_token"]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.add_special_tokens(added)
    sep, cls = ((BERT_ROLES[role], vocabulary[BERT_ROLES[role]]) for role in ("sep_token", "cls_token"))
    backend.post_processor = tokenizers.processors.BertProcessing(sep, cls)
    tokenizer = Tokenizer(str(folder), backend, BERT_ROLES)
    tokenizer.save(folder)
    return tokenizer


def write_synthetic_dataset(prefix: Path, tokenizer: Tokenizer, seq_len: int, ragged: bool = False) -> None:
    """Writes synthetic documents that each fill a sample, or `ragged` ones. Ids follow Zipf's law, so a loss falls."""
    generator, max_tokens = np.random.default_rng(0), seq_len - 2
    count = max(2, SYNTHETIC_TOKENS // seq_len)
    lengths = generator.integers(1, max_tokens, count, endpoint=True) if ragged else np.full(count, max_tokens)
    ordinary = np.setdiff1d(np.arange(tokenizer.vocab_size), list(tokenizer.special_ids))
    weights = 1 / np.arange(1, len(ordinary) + 1)
    ids = generator.choice(ordinary, lengths.sum(), p=weights / weights.sum())
    documents = (each.tolist() for each in np.split(ids, lengths.cumsum()[:-1]))
    sentences = ([text[i : i + SENTENCE_LENGTH] for i in range(0, len(text), SENTENCE_LENGTH)] for text in documents)
    write_dataset(prefix, sentences, tokenizer)
