# BERT-base on BERT's budget, each run on one node of 8 GPUs. Use --slurm.
base: bpdec-base
arms: core
seeds: [1, 2, 3]
equal: [tokens, flops]
settings:
  objective: {handover: 0}  # the arms are the paper's method and its parts
  checkpoint: {minutes: 30, keep: 2}
finetune: {optimizer.lr: [2e-5, 3e-5, 5e-5]}
tasks: [cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte, squad, squad2]
probe: {rows: 8192, valid_rows: 1024, lr: 1e-3}
slurm: {nodes: 1, gpus_per_node: 8, time: "24:00:00"}
