"""Tokenizers, tokenized datasets, and the packed samples that each step reads from them."""
