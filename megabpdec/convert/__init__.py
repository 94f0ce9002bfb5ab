"""Models in and out, in Hugging Face's format and Megatron-LM's. Start reading at `pretrained.py`."""
