"""Attention over packed sequences with key limits."""

from megabpdec_kernels.attention.reference import Attend, Packing

__all__ = ["Attend", "Packing"]
