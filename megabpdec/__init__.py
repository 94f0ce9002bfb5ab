"""Pretrain BERT-like encoders with BPDec. The public interface is the `megabpdec` command and the names below."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from megabpdec.errors import UserError

if TYPE_CHECKING:
    from megabpdec.checkpoint.trained import TrainedModel, load
    from megabpdec.model.own_layer import LayerTools
    from megabpdec.objectives.example import Example

__version__ = "0.1.0"
__all__ = ["Example", "LayerTools", "TrainedModel", "UserError", "load"]

# Imported on first use, since they bring PyTorch and --help must answer at once.
_HOMES = {
    "Example": "objectives.example",
    "LayerTools": "model.own_layer",
    "TrainedModel": "checkpoint.trained",
    "load": "checkpoint.trained",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'megabpdec' has no attribute {name!r}")
    return getattr(import_module(f"megabpdec.{_HOMES[name]}"), name)
