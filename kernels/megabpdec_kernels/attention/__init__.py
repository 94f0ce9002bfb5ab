"""Attention over packed sequences, with key limits and sliding windows."""

from megabpdec_kernels.attention.reference import Attend, VarlenMetadata, WindowMetadata
from megabpdec_kernels.attention.window import with_window

__all__ = ["Attend", "VarlenMetadata", "WindowMetadata", "with_window"]
