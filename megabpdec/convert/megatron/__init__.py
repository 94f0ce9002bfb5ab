"""Megatron-LM's BERT checkpoints, which are read and written without importing Megatron."""
