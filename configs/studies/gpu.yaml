# A billion tokens a run. An arm's three seeds take about two hours on one GPU that sustains 100 TFLOP/s.
base: modern-base
settings:
  objective: {handover: 0}  # the arms are the paper's method and its parts
  data: {seq_len: 128}
  model: {layers: 12, hidden: 512}
  train: {steps: 30000, global_batch: 256, micro_batch: auto, validate_every: 2000}
  optimizer: {lr: 1e-3, cooldown: 0.2}
  checkpoint: {every: 2000, keep: 2}
arms: core
seeds: [1, 2, 3]
equal: [tokens, flops]
finetune: {optimizer.lr: 1e-4, train.epochs: 3}
tasks:
  cola:
  sst2: {data.train_rows: 20000}
  mrpc:
  stsb:
  qnli: {data.train_rows: 20000}
  mnli: {data.train_rows: 50000}
  rte:
probe: {rows: 16384, valid_rows: 2048, lr: 1e-3}
slurm: {gpus_per_node: 1, time: "3:00:00"}
