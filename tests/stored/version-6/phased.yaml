extends: tiny
data: {train: data, split: "90,10", seq_len: 16}
model: {layers: 1, hidden: 16, heads: 2, mlp: 16, dropout: 0.1}
decoder: {layers: 1}
objective:
  mixture: {low: {kind: mlm, share: 3, head: low}, high: {kind: mlm, rate: 0.5, head: high, distill: false}}
  export_head: low
distill: {teacher: run/checkpoints/step-00000003}
train: {global_batch: 6, initial_batch: 2, batch_rampup: 2, precision: fp32, validate_every: 1, validate_rows: 8}
optimizer: {name: muon, warmup: 30 tokens}
checkpoint: {keep: 1, keep_best: 1}
phases:
  short: {train: {tokens: 250}}
  long: {data: {seq_len: 32}, model: {rope_theta: 777}, train: {epochs: 1}, optimizer: {schedule: 1-sqrt}}
