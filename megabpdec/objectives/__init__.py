"""Pretraining objectives (masked LM, causal LM, span corruption, ...): from samples of tokens to a `Batch`."""
