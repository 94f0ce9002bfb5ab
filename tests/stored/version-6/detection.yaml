extends: tiny
data: {train: data, split: "90,10", seq_len: 32}
model: {family: deberta, export_as: none, layers: 2, hidden: 16, heads: 4, head_dim: 6, mlp: 16, dropout: 0.1,
  max_positions: 32, positions: learned, scale_attention: false, scale_logits: true, relative_terms: [bias, c2p, p2c],
  relative_buckets: 6, relative_distance: 12, share_relative_projections: false, conv_kernel: 3, conv_activation: tanh}
objective: {kind: rtd, discriminator_weight: 20}
generator: {layers: 2, hidden: 8}
decoder: {kind: emd}
train: {steps: 6, global_batch: 8, precision: fp32, validate_every: 3, validate_rows: 8}
