"""Running a conversion's source and its result on the same input."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from megabpdec.convert.pretrained import Pretrained
from megabpdec.errors import UserError
from megabpdec.files import read_json
from megabpdec.model.network import Model
from megabpdec.model.weights import random_weights, shapes
from megabpdec.objectives.batch import Batch, Terms
from megabpdec_kernels.attention.torch_attention import torch_attention

LONGEST = 512
MOST_SCORED = 32  # tokens whose logits are compared
FP32_TOLERANCE = 2e-3  # of the largest output; leaves room for the two forms of GELU

Outputs = dict[str, Tensor]


def compare(source: Pretrained, result: Pretrained, dtype: torch.dtype) -> dict[str, Any]:
    """Our model runs the source, and `transformers` whichever of the two it can load. Refuses a faulty result."""
    ids, types = _probe(source)
    expected = (_stock_outputs if source.stock_folder else _own_outputs)(source, ids, types)
    runners = [_stock_outputs] * bool(result.stock_folder)
    runners += [_own_outputs] * bool(source.stock_folder or not runners)
    results = [run(result, ids, types) for run in runners]

    largest = {}
    for kind, values in expected.items():
        unpadded = torch.stack([outputs[kind][:, : values.shape[1]] for outputs in results])
        largest[kind] = largest_difference(source.name, kind, values, unpadded, dtype)

    def name(run: Callable[..., Outputs]) -> str:
        return "transformers" if run is _stock_outputs else "megabpdec"

    source_runner = "transformers" if source.stock_folder else "megabpdec"
    return {
        "compared": f"the source in {source_runner}, the result in {' and '.join(map(name, runners))}",
        **{f"largest_{kind}_difference": value for kind, value in largest.items()},
    }


def largest_difference(source: str, kind: str, expected: Tensor, found: Tensor, dtype: torch.dtype) -> float:
    largest = (found - expected).abs().max()
    if not expected.isfinite().all():
        raise UserError(f"The outputs of {source} aren't finite. Convert an earlier checkpoint.")
    if not largest.isfinite():
        raise UserError(f"The weights of {source} overflow {dtype}. Choose --dtype bf16 or fp32.")
    if dtype == torch.float32 and largest > FP32_TOLERANCE * expected.abs().max():
        raise UserError(
            f"Converted, {source} gives {kind} outputs that differ by {largest:.3g}, so nothing was "
            "written. It must use something that its settings don't show, or this is our bug."
        )
    return float(f"{largest:.2g}")


def load_in_transformers(folder: Path, form: str = "MaskedLM") -> Any:
    """In fp32, with none of the folder's code, and without a report of the heads that this class doesn't use."""
    import transformers
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.for_model(**read_json(folder / "config.json") | {"return_dict": True})
        options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": False}
        return getattr(transformers, f"AutoModelFor{form}").from_pretrained(folder, config=config, **options).eval()
    finally:
        logging.set_verbosity(verbosity)


def stock_head(stock: Any) -> nn.Module:
    """So that logits are computed only where they are wanted."""
    return nn.Sequential(*(module for module in stock.children() if module is not stock.base_model))


def _probe(model: Pretrained) -> tuple[Tensor, Tensor]:
    """Random ids and token types."""
    architecture, generator = model.architecture, torch.Generator().manual_seed(0)
    length = min(LONGEST, architecture.max_positions)
    ids = torch.randint(architecture.vocab_size, (length,), generator=generator)
    is_padding = ids == architecture.position_offset - 1  # to which RoBERTa gives no position
    ids[is_padding] = architecture.position_offset % architecture.vocab_size
    return ids, torch.randint(architecture.token_types, (length,), generator=generator)


def _outputs(model: Pretrained, hidden: Tensor, head: Callable[[Tensor], Tensor]) -> Outputs:
    scored = hidden[:: max(1, len(hidden) // MOST_SCORED)]
    size = model.architecture.vocab_size  # its folder may still have padding rows
    return {"encoder": hidden} | ({"logit": head(scored)[:, :size]} if model.has_head else {})


@torch.no_grad()
def _stock_outputs(model: Pretrained, ids: Tensor, types: Tensor) -> Outputs:
    assert model.stock_folder
    stock = load_in_transformers(model.stock_folder)
    inputs = {} if model.architecture.is_modern else {"token_type_ids": types[None]}
    return _outputs(model, stock.base_model(ids[None], **inputs).last_hidden_state[0], stock_head(stock))


@torch.no_grad()
def _own_outputs(model: Pretrained, ids: Tensor, types: Tensor) -> Outputs:
    architecture, names = model.architecture.encoder_only(), model.encoder_names()
    fresh = random_weights(architecture, seed=0)
    network = Model(architecture, torch_attention).eval()
    network.assign(
        {name: nn.Parameter((model.read if name in names else fresh)(name)) for name in shapes(architecture)}
    )
    assert network.head
    return _outputs(model, network.advance(_one_sequence(ids, types)).hidden, network.head.logits)


def _one_sequence(ids: Tensor, types: Tensor) -> Batch:
    """Every token sees every other, and is a target."""
    length = len(ids)
    rows, ends = torch.arange(length), torch.tensor([0, length], dtype=torch.int32)
    limits = torch.full((length,), length, dtype=torch.int32)
    return Batch(
        input_ids=ids,
        positions=rows,
        token_types=types,
        dropout_keys=torch.ones_like(limits),
        limits=limits[None],
        target_rows=rows,
        target_limits=limits,
        labels=ids,
        from_decoder=torch.zeros(length),
        masked=torch.zeros(length, dtype=torch.bool),
        offsets=ends,
        target_offsets=ends,
        max_length=length,
        terms=Terms(()),
        counts={},
    )
