"""Checkpoints of whole tensors, readable on any layout."""
