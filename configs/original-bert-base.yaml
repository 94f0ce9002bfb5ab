# BERT's own recipe, first phase: static masks and NSP at length 128, for nine tenths of a million steps.
# original-bert-base-512 goes on from it. The data needs --split-sentences.
extends: bert-base
data:
  seq_len: 128
  format: segment-pair
objective:
  static_copies: 10
  pair: nsp
train:
  steps: 900000
optimizer:
  warmup: 10000
  final_lr: 1e-5
