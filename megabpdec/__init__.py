"""Pretrain BERT-like encoders with BPDec. The public interface is the `megabpdec` command and the names below."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from megabpdec.errors import UserError

if TYPE_CHECKING:
    from megabpdec.api import TrainedModel, load
    from megabpdec.model.decoders import LayerTools
    from megabpdec.objectives.custom import Example

__version__ = "0.1.0"
__all__ = ["Example", "LayerTools", "TrainedModel", "UserError", "load"]

# Imported on first use, since they bring PyTorch and --help must answer at once.
_LAZY_IMPORTS = {
    "Example": "objectives.custom",
    "LayerTools": "model.decoders",
    "TrainedModel": "api",
    "load": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'megabpdec' has no attribute {name!r}")
    return getattr(import_module(f"megabpdec.{_LAZY_IMPORTS[name]}"), name)
