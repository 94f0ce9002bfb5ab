extends: tiny
data: {train: data, split: "90,10", seq_len: 32, format: segment-pair}
model: {family: bert, layers: 1, hidden: 16, heads: 2, mlp: 16, max_positions: 32, dropout: 0.1}
objective: {pair: nsp, unit: word}
train: {steps: 6, global_batch: 8, precision: fp32, validate_every: 3, validate_rows: 8}
optimizer: {warmup: 1}
