# ELECTRA-base: replaced-token detection, with a generator of a third of the width and plainly shared embeddings.
data:
  seq_len: 512
model:
  family: electra
  layers: 12
  hidden: 768
objective:
  kind: rtd
  mask_share: 0.85
  discriminator_weight: 50
generator:
  layers: 12
  hidden: 256
  sharing: plain
train:
  steps: 766000
  global_batch: 256
  validate_every: 5000
optimizer:
  lr: 2e-4
  warmup: 10000
  betas: [0.9, 0.999]
checkpoint:
  every: 5000
