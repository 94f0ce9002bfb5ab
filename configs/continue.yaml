# Continues a trained encoder on new text. Name it with model.init_from, which also sets the shape.
data:
  seq_len: 512
model:
  init_from: ???
decoder:
  layers: 2
train:
  steps: 10000
  global_batch: 256
  validate_every: 500
optimizer:
  lr: 5e-5
  warmup: 0.06
  betas: [0.9, 0.999]
checkpoint:
  every: 500
