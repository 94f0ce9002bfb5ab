# ModernBERT-base's shape, with global attention in every layer, and a BPDec decoder.
extends: bpdec-base
model:
  family: modern
  layers: 22
  dropout: 0
train:
  steps: 125000
  global_batch: 2048
  validate_every: 1000
optimizer:
  lr: 5e-4
  schedule: wsd
  warmup: 0.03
  betas: [0.9, 0.98]
checkpoint:
  every: 1000
