"""Megatron-LM's BERT checkpoints, read and written without Megatron."""
