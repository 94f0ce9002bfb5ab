# DeBERTa-v3-base, as the pretraining script in its repository has it: replaced-token detection, with a generator of
# half the depth that predicts through the enhanced mask decoder.
data:
  seq_len: 512
model:
  family: deberta
  layers: 12
  hidden: 768
decoder:
  kind: emd
  layers: 2
objective:
  kind: rtd
train:
  steps: 1000000
  global_batch: 256
  validate_every: 5000
optimizer:
  lr: 1e-4
  warmup: 10000
  betas: [0.9, 0.999]
checkpoint:
  every: 5000
