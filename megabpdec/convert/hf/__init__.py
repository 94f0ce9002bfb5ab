"""Hugging Face's format: `classes.py` maps our models to `transformers`, and `model.py` reads and writes folders."""
