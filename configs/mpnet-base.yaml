# MPNet-base's shape, trained with BPDec. Its class needs a tokenizer that pads with the id 1, such as `--kind bpe`.
extends: bpdec-base
model:
  family: mpnet
