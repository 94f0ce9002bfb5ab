# Learns in minutes on a laptop. Runs this small need the modern family's RoPE.
data:
  seq_len: 64
model:
  family: modern
  layers: 4
  hidden: 128
  heads: 4
  dropout: 0
decoder:
  layers: 2
train:
  steps: 2000
  global_batch: 32
  validate_every: 250
  validate_rows: 512
optimizer:
  lr: 2e-3
  schedule: wsd
  warmup: 0.05
  cooldown: 0.3
checkpoint:
  every: 500
