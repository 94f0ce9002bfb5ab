# BERT-base's encoder with the paper's 2 decoder layers, on BERT's budget of a million steps at batch size 256.
data:
  seq_len: 512
model:
  family: bert
  layers: 12
  hidden: 768
decoder:
  layers: 2
train:
  steps: 1000000
  global_batch: 256
  validate_every: 5000
optimizer:
  lr: 1e-4
  warmup: 0.01
  betas: [0.9, 0.999]
checkpoint:
  every: 5000
