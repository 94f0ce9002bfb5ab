"""Fill in masks with an exported model, using only `transformers`."""

import sys

from transformers import logging, pipeline

SENTENCES = [
    "Return the number [MASK] items in the list.",
    "If the file does [MASK] exist, an exception is raised.",
    "Return [MASK] if the object is a class.",
    "This method can [MASK] used to create a new instance.",
    "The default [MASK] is None.",
]

logging.disable_progress_bar()
fill = pipeline("fill-mask", model=sys.argv[1], top_k=3)
for sentence in SENTENCES:
    guesses = (f"{guess['token_str']} {guess['score']:.0%}" for guess in fill(sentence))
    print(f"{sentence:<58}{', '.join(guesses)}")
