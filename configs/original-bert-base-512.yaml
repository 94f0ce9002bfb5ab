# BERT's second phase: the last tenth of the steps, and of the learning rate's fall, at length 512.
extends: original-bert-base
data:
  seq_len: 512
model:
  init_from: runs/original-bert-base
  init_with: optimizer
train:
  steps: 100000
optimizer:
  lr: 1e-5
  warmup: 0
  final_lr: 0
