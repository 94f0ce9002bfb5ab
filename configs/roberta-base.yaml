# RoBERTa's published base recipe, with no decoder. Its tokenizer is `--kind bpe --vocab-size 50265`.
extends: bert-base
model:
  export_as: roberta
train:
  steps: 125000
  global_batch: 2048
  validate_every: 1000
optimizer:
  lr: 5e-4
  warmup: 0.08
  betas: [0.9, 0.98]
  clip: 0
checkpoint:
  every: 1000
