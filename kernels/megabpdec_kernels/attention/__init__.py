"""Attention over packed sequences, with key limits, sliding windows and relative positions."""

from megabpdec_kernels.attention.reference import Attend, RelativeTerms, VarlenMetadata, WindowMetadata
from megabpdec_kernels.attention.window import with_window

__all__ = ["Attend", "RelativeTerms", "VarlenMetadata", "WindowMetadata", "with_window"]
