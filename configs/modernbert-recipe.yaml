# ModernBERT-base's whole recipe, by plain MLM. To scale it down, set train.tokens, train.batch_tokens and the model's
# sizes. For BPDec, set decoder.layers=2 objective.hide=targets. The released model is an average of checkpoints: for
# that, train with checkpoint.keep_best=3 and validation data, and export with --average best,last.
data:
  seq_len: 1024
model:
  family: modern
  layers: 22
  hidden: 768
  window: 128
  layer_types: [global, local, local]
  rope_theta: 10000
  local_rope_theta: 10000
  dropout: 0
decoder:
  layers: 0
objective:
  hide: none
  rate: 0.3
train:
  batch_tokens: 4718592 # 4,608 samples of 1,024 tokens
  initial_batch: 0.16667 # 768 samples
  batch_rampup: 0.029 # 50B tokens
  validate_every: 4000
optimizer:
  name: stable_adamw
  lr: 8e-4
  schedule: constant
  warmup: 0.01 # 3B tokens, since the first batches are small
  clip: 0 # the optimizer clips each tensor's update instead
  weight_decay: 0.0125 # the published 1e-5 is not scaled by the peak learning rate, and ours is
checkpoint:
  every: 4000
phases:
  stable:
    train: {tokens: 1719B}
  long:
    data: {seq_len: 8192}
    model: {rope_theta: 160000}
    train: {tokens: 250B, validate_rows: 128}
    optimizer: {lr: 3e-4, weight_decay: 0.033}
  decay: # name its better data in phases.decay.data.train
    train: {tokens: 50B, validate_every: 1000}
    optimizer: {schedule: 1-sqrt, final_lr: 3e-7}
