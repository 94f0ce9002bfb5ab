# mmBERT-base's whole recipe, by plain MLM. Give data.train one entry for each language, and add languages in
# phases.long.data.train and phases.decay.data.train. It scales down as modernbert-recipe does.
data:
  seq_len: 1024
  temperature: 0.7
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
  initial_batch: 0.08333 # 384 samples
  batch_rampup: 0.026 # 60B tokens
  validate_every: 10B
optimizer:
  name: stable_adamw
  lr: 8e-4
  schedule: constant
  warmup: 0.008 # 3B tokens, as a share of the steps of the first two phases
  clip: 0 # the optimizer clips each tensor's update instead
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.1 # the published 8e-5 is not scaled by the peak learning rate, and ours is
checkpoint:
  every: 10B
phases:
  stable:
    train: {tokens: 2.3T}
  long:
    data: {seq_len: 8192, temperature: 0.5}
    model: {rope_theta: 160000, local_rope_theta: 160000}
    objective: {rate: 0.15}
    train: {tokens: 600B, validate_rows: 128}
  decay:
    data: {temperature: 0.3}
    objective: {rate: 0.05}
    train: {tokens: 100B}
    optimizer: {schedule: 1-sqrt, final_lr: 1.6e-5}
