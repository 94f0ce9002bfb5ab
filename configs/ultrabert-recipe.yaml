# UltraBERT-base's recipe, as far as it is published. Name the teacher in distill.teacher; without one, it trains by MLM
# alone. The first length, the batch size and the optimizer are not published, so they follow ModernBERT's.
# It scales down as modernbert-recipe does.
data:
  seq_len: 1024
model:
  family: ultrabert
  layers: 24
  hidden: 768
  heads: 6
  dropout: 0
decoder:
  layers: 0
objective:
  hide: none
  mixture: # two masking rates, each with its own LM head. Only the exported one is distilled
    low: {kind: mlm, rate: 0.05, share: 4, head: low}
    high: {kind: mlm, rate: 0.5, share: 1, head: high, distill: false}
  export_head: low
train:
  batch_tokens: 4718592
  validate_every: 10B
optimizer:
  name: stable_adamw
  lr: 8e-4
  schedule: constant
  warmup: 0.01
  clip: 0
  weight_decay: 0.0125
checkpoint:
  every: 10B
phases:
  stable:
    train: {tokens: 1.9T}
  long:
    data: {seq_len: 32768}
    train: {tokens: 100B, validate_rows: 32}
    optimizer: {schedule: 1-sqrt}
