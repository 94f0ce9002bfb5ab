"""Spreading a model over ranks."""
