"""Spreading a model over ranks, on DeepSpeed."""
