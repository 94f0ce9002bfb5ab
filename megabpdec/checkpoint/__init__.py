"""Checkpoints of full (unsharded) tensors, which any parallel layout can load."""
