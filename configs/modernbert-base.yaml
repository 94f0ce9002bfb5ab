# ModernBERT-base as it was released, with a BPDec decoder, on the first phase of its recipe: 1.7T tokens.
# modernbert-base-8192 goes on from it. modernbert-recipe has the whole published recipe in one config.
data:
  seq_len: 1024
model:
  family: modern
  layers: 22
  hidden: 768
  max_positions: 8192
  window: 128
  layer_types: [global, local, local]
  rope_theta: 160000
  local_rope_theta: 10000
  dropout: 0
decoder:
  layers: 2
objective:
  rate: 0.3
train:
  steps: 365000
  global_batch: 4608
optimizer:
  lr: 8e-4
  schedule: wsd
  warmup: 0.01
  cooldown: 0.1
  weight_decay: 0.0125 # ModernBERT's 1e-5 is not scaled by the peak learning rate, and AdamW's is
