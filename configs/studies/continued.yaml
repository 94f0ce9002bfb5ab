# Continues BERT-Tiny on a million tokens of your text. About 100 minutes in all on 2 CPU cores, with --jobs 2.
base: continue
settings:
  model: {init_from: google/bert_uncased_L-2_H-128_A-2}
  data: {seq_len: 128}
  train: {steps: 300, global_batch: 32, precision: fp32, validate_every: 300, validate_rows: 64}
  optimizer: {lr: 3e-4}
  checkpoint: {every: 100, keep: 1}
arms: choices
models: [google/bert_uncased_L-2_H-128_A-2]  # if the study can't tell this from the arms, it can't tell anything
seeds: [1, 2, 3, 4, 5]
equal: [flops]
finetune: {optimizer.lr: 5e-4, train.epochs: 1, train.precision: fp32}
tasks:
  mlm:
  classify/authors: {train.epochs: 2}
  sst2: {data.train_rows: 10000}
  similarity:
  retrieval:
probe: {rows: 0}
