"""What each arm's exported encoder costs to serve in stock `transformers`, beside the baseline's."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megabpdec.bench.timing import Side, Work, compare
from megabpdec.convert.check import load_in_transformers
from megabpdec.errors import UserError
from megabpdec.parallel.world import World

ROWS = 8
TURNS = 15


def measure_serving(encoders: Mapping[str, Path], length: int) -> dict[str, Any]:
    """The first is the baseline. It is timed twice, and its ratio to itself shows the machine's noise."""
    device, sides = World().device, list(encoders.items())
    sides.append((f"{sides[0][0]}, again", sides[0][1]))
    models = {name: _load(folder).to(device) for name, folder in sides}
    timings = compare(
        [Side(name, partial(_forward_pass, model, length)) for name, model in models.items()], TURNS, device
    )
    rows = []
    for (name, model), timing in zip(models.items(), timings, strict=True):
        if "cause" in timing:
            raise UserError(f"The encoder of {name} can't be timed: {timing['cause']}")
        sizes = {
            "parameters": sum(weight.numel() for weight in model.parameters()),
            "milliseconds": 1000 * ROWS * length / timing["tokens_per_s"],
        }
        rows.append({"arm": name, **sizes, **{key: timing.get(key, 1.0) for key in ("ratio", "lowest", "highest")}})
    on = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU thread(s)"
    return {"device": on, "rows": ROWS, "length": length, "turns": TURNS, "arms": rows}


def _load(folder: Path) -> Any:
    """Without the MLM head, and with the attention that `transformers` would choose."""
    model = load_in_transformers(folder).base_model
    model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
    return model


def _forward_pass(model: Any, length: int) -> Work:
    ids = torch.randint(model.config.vocab_size, (ROWS, length), generator=torch.Generator().manual_seed(0))
    ids = ids.to(model.device)

    @torch.inference_mode()
    def work() -> float:
        model(input_ids=ids)
        return ids.numel()

    return work
