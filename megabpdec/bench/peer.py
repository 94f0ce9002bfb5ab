"""The same encoder as people train it with `transformers`, given every advantage that needs no new model code."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

from megabpdec.bench.workload import Workload, micro_batch
from megabpdec.convert.hf.config import to_hf_config
from megabpdec.optim.lr_scheduler import learning_rate
from megabpdec.training.setup import Run

SHORT_DOCUMENTS = 32  # in a batch, as in most BERT recipes


def sequences_of(run: Run, samples: range) -> list[Tensor]:
    """The sequences that we pack into these rows, one by one."""
    rows = run.corpus.rows(np.array(samples))
    is_real = rows.positions >= 0
    starts = np.flatnonzero(rows.positions[is_real] == 0)
    return list(torch.from_numpy(rows.ids[is_real]).long().tensor_split(starts[1:].tolist()))


def stock_collator(run: Run, folder: Path, **options: Any) -> Any:
    run.tokenizer.save(folder / "peer")
    tokenizer = AutoTokenizer.from_pretrained(folder / "peer")
    return DataCollatorForLanguageModeling(tokenizer, mlm_probability=run.config.objective.rate, **options)


def collate_by_hand(collator: Any, special_ids: Tensor, sequences: list[Tensor]) -> dict[str, Tensor]:
    """Several times faster than calling the collator, of which it uses only the masking step."""
    ids = pad_sequence(sequences, batch_first=True, padding_value=collator.tokenizer.pad_token_id)
    inputs, labels = collator.torch_mask_tokens(ids, torch.isin(ids, special_ids))
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    if lengths.min() == ids.shape[1]:  # with no mask, SDPA can take its fastest kernel
        return {"input_ids": inputs, "labels": labels}
    return {"input_ids": inputs, "labels": labels, "attention_mask": torch.arange(ids.shape[1]) < lengths[:, None]}


class Peer:
    def __init__(self, workload: Workload, run: Run, compiled: bool = False) -> None:
        self._run, self._device, self._dtype = run, workload.device, workload.dtype
        self._collator = stock_collator(run, workload.folder)
        self._special_ids = torch.tensor(list(run.tokenizer.special_ids))
        is_packed = run.config.data.format == "doc-sentences"
        self._batch_size = workload.peer_batch or (SHORT_DOCUMENTS if is_packed else len(micro_batch(run)))

        config = AutoConfig.for_model(**to_hf_config(run.architecture, run.tokenizer, run.config.model.dropout))
        self.model = AutoModelForMaskedLM.from_config(config, attn_implementation="sdpa").to(self._device).train()
        self._forward = torch.compile(self.model) if compiled else self.model
        settings = run.config.optimizer.model_dump(include={"betas", "eps", "weight_decay"})
        self._optimizer = torch.optim.AdamW(self.model.parameters(), fused=True, **settings)
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=self._dtype == torch.float16)

    def step(self, step: int) -> dict[str, float]:
        """Returns the real `tokens` that it trained on, and the `slots` that they took with their padding."""
        config, sequences = self._run.config, sequences_of(self._run, self._run.samples(step))
        count = math.ceil(len(sequences) / self._batch_size)
        groups = [sequences[index::count] for index in range(count)]
        for group in groups:  # a GPU works on one batch while the next is collated
            self._scaler.scale(self.loss(self.collate(group)) / count).backward()
        self._scaler.unscale_(self._optimizer)
        if config.optimizer.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), config.optimizer.clip)
        self._optimizer.param_groups[0]["lr"] = learning_rate(config, step)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return {"tokens": sum(map(len, sequences)), "slots": sum(len(group) * max(map(len, group)) for group in groups)}

    def collate(self, sequences: list[Tensor]) -> dict[str, Tensor]:
        batch = collate_by_hand(self._collator, self._special_ids, sequences)
        if self._device.type == "cuda":
            batch = {name: value.pin_memory().to(self._device, non_blocking=True) for name, value in batch.items()}
        return batch

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
            return self._forward(**batch).loss
