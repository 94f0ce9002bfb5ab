"""Tokenizers, token datasets, and the rows that each step reads from them."""
