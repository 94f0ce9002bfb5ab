"""The peer from Hugging Face `transformers`: a training step, and the `masking` suite, which times its data collator.

The peer trains the same encoder on the same sequences, with every optimisation that needs no new model code.
"""

import logging
import math
from collections.abc import Callable
from functools import partial
from itertools import count, cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from megabpdec.bench.results import Row, Side, Work, compare
from megabpdec.bench.workload import Workload, build_batch, micro_batch_samples
from megabpdec.convert.hf.config import to_hf_config
from megabpdec.errors import UserError, one_line
from megabpdec.optim.lr_scheduler import get_lr
from megabpdec.training.run import Run

log = logging.getLogger(__name__)

PACKED_BATCH_SIZE = 32  # the peer's default where we pack documents, as in most BERT recipes
COLLATOR_BATCHES = 8


def sequences_of(run: Run, samples: range) -> list[Tensor]:
    """The separate sequences that are packed into these samples."""
    packed = run.train_data.read(np.array(samples))
    is_real = packed.positions >= 0
    starts = np.flatnonzero(packed.positions[is_real] == 0)
    return list(torch.from_numpy(packed.ids[is_real]).long().tensor_split(starts[1:].tolist()))


def hf_collator(run: Run, folder: Path, **options: Any) -> Any:
    run.tokenizer.save(folder / "peer")
    tokenizer = AutoTokenizer.from_pretrained(folder / "peer")
    return DataCollatorForLanguageModeling(tokenizer, mlm_probability=run.config.objective.rate, **options)


def pad_and_mask(collator: Any, special_ids: Tensor, sequences: list[Tensor]) -> dict[str, Tensor]:
    """Pads a batch and calls only the collator's masking step, which is several times faster than the collator."""
    ids = pad_sequence(sequences, batch_first=True, padding_value=collator.tokenizer.pad_token_id)
    inputs, labels = collator.torch_mask_tokens(ids, torch.isin(ids, special_ids))
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    if lengths.min() == ids.shape[1]:  # with no mask, SDPA can take its fastest kernel
        return {"input_ids": inputs, "labels": labels}
    return {"input_ids": inputs, "labels": labels, "attention_mask": torch.arange(ids.shape[1]) < lengths[:, None]}


def window_kernels(device: torch.device) -> list[str]:
    """The `attn_implementation`s that skip the keys outside a window, fastest first. SDPA only masks those keys."""
    # Given a FlashAttention that isn't installed, transformers would download one. Flex can't train on a CPU.
    is_installed = {
        "flash_attention_3": is_flash_attn_3_available(),
        "flash_attention_2": is_flash_attn_2_available(),
        "flex_attention": True,
    }
    return [name for name in is_installed if is_installed[name]] if device.type == "cuda" else []


def compile_by_layer(model: Any) -> Any:
    """Compiles each layer, and the head with its loss. The layers share their compiled code, as ours do."""
    for layer in next(module for module in model.modules() if isinstance(module, nn.ModuleList)):
        layer.compile()
    model.base_model.forward = torch.compiler.disable(model.base_model.forward)
    return torch.compile(model)


def masked_lm_config(run: Run) -> Any:
    """The config of the run's encoder, with the class's own sparse prediction if it has that."""
    if run.config.objective.detects:
        raise UserError("transformers can't train by replaced-token detection. To compare, set objective.kind=mlm.")
    settings = to_hf_config(run.architecture, run.tokenizer, run.config.model.dropout)
    if settings["model_type"] not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise UserError(f"transformers has no masked LM of type {settings['model_type']} to compare with.")
    config = AutoConfig.for_model(**settings)
    if hasattr(config, "sparse_prediction"):
        config.sparse_prediction = True
    return config


class HFTrainer:
    """Trains the run's encoder as a `transformers` masked LM, with its fastest attention, fused AdamW and autocast.

    With `sparse`, the head gets only the targets, even if the class has no such option.
    """

    def __init__(self, workload: Workload, run: Run, compiled: bool = False, sparse: bool = False) -> None:
        self._run, self._device, self._dtype = run, workload.device, workload.dtype
        has_option = hasattr(masked_lm_config(run), "sparse_prediction")
        self._is_sparse, self._picks_targets = sparse or has_option, sparse and not has_option
        self._collator = hf_collator(run, workload.folder)
        self._special_ids = torch.tensor(list(run.tokenizer.special_ids))
        is_packed = run.config.data.format == "doc-sentences"
        self._batch_size = workload.peer_batch or (PACKED_BATCH_SIZE if is_packed else len(micro_batch_samples(run)))

        self._build_fastest_model(compiled)
        settings = run.config.optimizer.model_dump(include={"betas", "eps", "weight_decay"})
        self._optimizer = torch.optim.AdamW(self.model.parameters(), fused=True, **settings)
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=self._dtype == torch.float16)

    @property
    def how(self) -> str:
        """The attention that it runs, and whether its head skips the tokens that aren't targets."""
        attention = self.model.config._attn_implementation.replace("sdpa", "SDPA")
        return f"{attention}, sparse prediction" if self._is_sparse else attention

    def _build_fastest_model(self, compiled: bool) -> None:
        for attention in window_kernels(self._device) if self._run.architecture.window else []:
            try:
                self._build_model(attention, compiled)
                sequences = sequences_of(self._run, self._run.samples(1))[: self._batch_size]
                self.loss(self.collate(sequences)).backward()
                self.model.zero_grad()
                return
            except Exception as error:  # each refuses some GPUs, precisions, head sizes or dropout
                log.warning("transformers can't use %s here, so it gets the next: %s", attention, one_line(error)[:200])
        self._build_model(None, compiled)  # SDPA, if the class has it

    def _build_model(self, attention: str | None, compiled: bool) -> None:
        config = masked_lm_config(self._run)
        self.model = AutoModelForMaskedLM.from_config(config, attn_implementation=attention).to(self._device).train()
        self._forward = compile_by_layer(self.model) if compiled else self.model

    def step(self, step: int) -> dict[str, float]:
        """Takes one optimizer step. Returns the number of real `tokens`, and of `slots`, which includes padding."""
        config, sequences = self._run.config, sequences_of(self._run, self._run.samples(step))
        count = math.ceil(len(sequences) / self._batch_size)
        groups = [sequences[index::count] for index in range(count)]
        for group in groups:  # a GPU works on one batch while the next is collated
            self._scaler.scale(self.loss(self.collate(group)) / count).backward()
        self._scaler.unscale_(self._optimizer)
        if config.optimizer.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), config.optimizer.clip)
        self._optimizer.param_groups[0]["lr"] = get_lr(config.optimizer, step, config.train.steps)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return {"tokens": sum(map(len, sequences)), "slots": sum(len(group) * max(map(len, group)) for group in groups)}

    def collate(self, sequences: list[Tensor]) -> dict[str, Tensor]:
        batch = pad_and_mask(self._collator, self._special_ids, sequences)
        if self._picks_targets:  # here on the host, since a GPU would have to wait for their number
            labels = batch["labels"].flatten()
            targets = (labels >= 0).nonzero()[:, 0]
            batch |= {"targets": targets, "labels": labels[None, targets]}
        if self._device.type == "cuda":
            batch = {name: value.pin_memory().to(self._device, non_blocking=True) for name, value in batch.items()}
        return batch

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
            if not self._picks_targets:
                return self._forward(**batch).loss
            inputs = dict(batch)
            with self.model.base_model.register_forward_hook(partial(_keep_targets, inputs.pop("targets"))):
                return self._forward(**inputs).loss


def _keep_targets(targets: Tensor, _encoder: nn.Module, _inputs: object, output: Any) -> None:
    """A forward hook that leaves only these tokens in the encoder's output, as one sequence."""
    output.last_hidden_state = output.last_hidden_state.flatten(0, 1).index_select(0, targets)[None]


def bench_masking(workload: Workload) -> list[Row]:
    """Times building masked batches on one core. We read our samples from disk, and the collator has its in memory.

    Our token and whole-word masking are both compared with the collator's token masking, which is its faster kind.
    """
    threads, rows = torch.get_num_threads(), []
    calls, masking_only = _collator_sides(workload)
    torch.set_num_threads(1)
    try:
        for unit in ("token", "word"):
            sides = [Side("ours", partial(_our_masking, workload, unit), is_ours=True), *calls, masking_only]
            first, *called, last = compare(sides, workload.turns, torch.device("cpu"))
            fastest = max(called, key=lambda row: row.get("tokens_per_s", 0))
            rows += [{"unit": unit, **row} for row in (first, fastest, last)]
    finally:
        torch.set_num_threads(threads)
    return rows


def _our_masking(workload: Workload, unit: str) -> Work:
    run, indices = workload.run(f"objective.unit={unit}"), count()
    return lambda: build_batch(run, micro_batch_samples(run, next(indices))).counts["tokens"]


def _collator_sides(workload: Workload) -> tuple[list[Side], Side]:
    """A side for each way to call the collator, and one for `pad_and_mask`."""
    run = workload.run()
    batches = [sequences_of(run, micro_batch_samples(run, index)) for index in range(COLLATOR_BATCHES)]
    special_ids = torch.tensor(list(run.tokenizer.special_ids))
    with_torch, with_numpy = (hf_collator(run, workload.folder, return_tensors=kind) for kind in ("pt", "np"))

    def with_special_mask(ids: Tensor) -> dict[str, list[int]]:
        return {"input_ids": ids.tolist(), "special_tokens_mask": torch.isin(ids, special_ids).int().tolist()}

    def side(name: str, collate: Callable[[list[Any]], object], form: Callable[[Tensor], Any]) -> Side:
        inputs = cycle([(list(map(form, batch)), sum(map(len, batch))) for batch in batches])

        def work() -> float:
            examples, tokens = next(inputs)
            collate(examples)
            return tokens

        return Side(name, lambda: work)

    calls = [
        side("collator (lists, torch)", with_torch, with_special_mask),
        side("collator (lists, numpy)", with_numpy, with_special_mask),
        side("collator (tensors)", with_torch, Tensor.clone),
        side("collator (arrays)", with_numpy, Tensor.numpy),
    ]
    return calls, side("its masking step alone", partial(pad_and_mask, with_torch, special_ids), Tensor.clone)
