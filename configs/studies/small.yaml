# About an hour in all on 2 CPU cores, with --jobs 2 and a vocabulary of 4,096.
base: tiny
settings:
  objective: {handover: 0}  # the arms are the paper's method and its parts
  data: {seq_len: 128}
  model: {layers: 3, hidden: 64, heads: 2}
  train: {steps: 1600, global_batch: 32, precision: fp32, validate_every: 200, validate_rows: 256}
  optimizer: {lr: 3e-3}
  checkpoint: {every: 200, keep: 2}
arms: core
seeds: [1, 2, 3]
equal: [tokens, flops]
finetune: {optimizer.lr: 1e-3, train.epochs: 2, train.precision: fp32}
tasks:
  sst2: {data.train_rows: 20000}
  mrpc:
  stsb:
