# T5-base's shape and objective. The tokenizer needs --sentinels 100.
extends: encoder-decoder-base
model:
  family: t5
