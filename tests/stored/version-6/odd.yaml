extends: tiny
data: {train: data, split: "90,10", seq_len: 32}
model: {export_as: none, layers: 4, hidden: 16, heads: 4, kv_heads: 2, mlp: 16, dropout: 0.1,
  norm: rms_norm, norm_eps: 1e-4, embedding_norm: false, first_attention_norm: true, activation: silu,
  attention_bias: true, mlp_bias: true, lm_head_bias: true, logit_bias: false, token_types: 2,
  rope_theta: 777, local_rope_theta: 55, window: 6, layer_types: [local, global], embedding_size: 8,
  lm_head: two_layer, lm_head_size: 12, head_activation: relu, tie_embeddings: false,
  layer_groups: 1, layers_per_group: 2}
decoder: {layers: 1}
train: {steps: 6, global_batch: 8, precision: fp32, validate_every: 3, validate_rows: 8}
