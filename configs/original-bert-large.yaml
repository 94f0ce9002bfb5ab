# The first phase of BERT's own recipe, at the large size.
extends: original-bert-base
model:
  layers: 24
  hidden: 1024
