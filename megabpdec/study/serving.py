"""What each arm's exported encoder costs to serve in stock `transformers`, beside the baseline's."""

import math
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import Any

import torch

from megabpdec.bench.timing import SHORTEST_TURN, Work, timed
from megabpdec.convert.check import load_in_transformers
from megabpdec.parallel.world import World

ROWS = 8
TURNS = 15


def measure_serving(encoders: Mapping[str, Path], length: int) -> dict[str, Any]:
    """The first is the baseline. It is timed twice, and its ratio to itself shows the machine's noise."""
    device, sides = World().device, list(encoders.items())
    sides.append((f"{sides[0][0]}, again", sides[0][1]))
    models = {name: _load(folder).to(device) for name, folder in sides}
    works = {name: _forward_pass(model, length) for name, model in models.items()}
    warm = [min(timed(work, device)[1] for _ in range(2)) for work in works.values()]
    repeats = math.ceil(SHORTEST_TURN / min(warm))
    # In turns, so that a machine whose speed drifts treats them alike.
    turns = [[timed(work, device, repeats)[1] / repeats for work in works.values()] for _ in range(TURNS)]
    rows = []
    for index, (name, model) in enumerate(models.items()):
        ratios = [turn[index] / turn[0] for turn in turns]
        parameters = sum(weight.numel() for weight in model.parameters())
        row = {"arm": name, "parameters": parameters, "milliseconds": 1000 * median(turn[index] for turn in turns)}
        rows.append(row | {"ratio": median(ratios), "lowest": min(ratios), "highest": max(ratios)})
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
