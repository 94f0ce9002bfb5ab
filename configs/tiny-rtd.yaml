# Replaced-token detection that learns in minutes on a laptop. A discriminator this small is helped by the convolution,
# which shows each token its neighbours from the first step.
data:
  seq_len: 64
model:
  family: deberta
  layers: 4
  hidden: 128
  heads: 4
  dropout: 0
  relative_buckets: 16
  relative_distance: 64
  conv_kernel: 3
objective:
  kind: rtd
train:
  steps: 1000
  global_batch: 32
  validate_every: 250
  validate_rows: 512
optimizer:
  lr: 1e-3
  schedule: wsd
  warmup: 0.05
  cooldown: 0.3
checkpoint:
  every: 500
