"""Encoders as embedding models: scoring them on similarity and retrieval, and training them contrastively.

`spec.py`, `model.py` and `embedder.py` turn texts into vectors as sentence-transformers does. `ranking.py` scores a
search. `beir.py` and `pairs.py` read the data, and `contrastive.py` is the job of `finetune embed`.
"""
