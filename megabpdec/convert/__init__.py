"""Checkpoint conversion to and from Hugging Face's and Megatron-LM's formats. Start reading at `pretrained.py`."""
