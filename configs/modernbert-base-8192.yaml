# ModernBERT's later phases, after modernbert-base: 250B tokens at length 8,192, then 50B while the rate decays.
extends: modernbert-base
data:
  seq_len: 8192
model:
  init_from: runs/modernbert-base
  init_with: decoder,optimizer
  rope_theta: 160000 # also if the earlier run had another
train:
  steps: 63600
  global_batch: 576
  validate_rows: 128
optimizer:
  lr: 3e-4
  warmup: 0.01
  cooldown: 0.167
  weight_decay: 0.033
