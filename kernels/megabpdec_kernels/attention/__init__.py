"""Attention over packed sequences with key limits."""

from megabpdec_kernels.attention.reference import Attend, VarlenMetadata

__all__ = ["Attend", "VarlenMetadata"]
