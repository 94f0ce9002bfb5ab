# The second phase of BERT's own recipe, at the large size.
extends: original-bert-base-512
model:
  layers: 24
  hidden: 1024
  init_from: runs/original-bert-large
