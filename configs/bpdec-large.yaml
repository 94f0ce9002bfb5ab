# BERT-large's encoder with the paper's 4 decoder layers.
extends: bpdec-base
model:
  layers: 24
  hidden: 1024
decoder:
  layers: 4
