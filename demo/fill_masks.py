"""Use an exported model. Nothing here comes from megabpdec."""

import sys

from transformers import AutoModelForMaskedLM, AutoTokenizer, logging

SENTENCES = [
    "Return the number [MASK] items in the list.",
    "If the file does [MASK] exist, an exception is raised.",
    "Return [MASK] if the object is a class.",
    "This method can [MASK] used to create a new instance.",
    "The default [MASK] is None.",
]

logging.disable_progress_bar()
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForMaskedLM.from_pretrained(sys.argv[1])
for sentence in SENTENCES:
    inputs = tokenizer(sentence, return_tensors="pt")
    is_mask = inputs.input_ids == tokenizer.mask_token_id
    inputs.attention_mask[is_mask] = 0  # as in pretraining
    chances, ids = model(**inputs).logits[is_mask][0].softmax(-1).topk(3)
    guesses = (f"{tokenizer.decode(token)} {chance:.0%}" for token, chance in zip(ids, chances, strict=True))
    print(f"{sentence:<58}{', '.join(guesses)}")
