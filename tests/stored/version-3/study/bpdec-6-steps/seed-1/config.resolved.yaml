data:
  train:
  - /tmp/example/data
  valid: null
  split:
  - 90.0
  - 10.0
  split_by: spread
  tokenizer: null
  seq_len: 32
  format: segment-pair
  short_share: 0.1
  skip: []
  cache: null
model:
  family: bert
  layers: 1
  hidden: 16
  heads: 2
  mlp: 16
  max_positions: 32
  export_as: bert
  norm: null
  pre_norm: null
  norm_eps: null
  embedding_norm: null
  first_attention_norm: null
  activation: null
  gated_mlp: null
  attention_bias: null
  mlp_bias: null
  norm_bias: null
  lm_head_bias: null
  logit_bias: null
  kv_heads: null
  positions: null
  rope_theta: null
  local_rope_theta: null
  window: null
  layer_types: null
  token_types: null
  embedding_size: null
  lm_head: null
  lm_head_size: null
  head_activation: null
  tie_embeddings: null
  layer_groups: null
  layers_per_group: null
  dropout: 0.1
  kernels: auto
  init_from: null
  new_tokenizer: false
  init_step: null
  init_with: []
decoder:
  kind: bpdec
  layers: 2
  unmask:
  - 0.5
  - 1.0
  mix: 0.8
  mix_by: token
objective:
  kind: mlm
  rate: 0.15
  initial_rate: null
  rate_steps: null
  mask_share: 0.8
  random_share: 0.1
  unit: word
  ngram_words: 3
  span_words: 10
  span_p: 0.2
  direction: forward
  suffix: 1.0
  mean_span: 3.0
  most_spans: 5
  growth: 1.0
  mode_token: null
  hide: targets
  handover: 0.1
  handover_every: 20
  static_copies: 0
  pair: nsp
  mixture: {}
train:
  steps: 6
  global_batch: 8
  micro_batch: null
  precision: fp32
  recompute: false
  compile: auto
  profile: null
  validate_every: 3
  validate_rows: 8
optimizer:
  name: adamw
  lr: 0.002
  schedule: wsd
  warmup: 1
  cooldown: 0.3
  final_lr: 0.0
  clip: 1.0
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-06
  weight_decay: 0.01
parallel:
  tensor: 1
  sequence: false
  pipeline: 1
  zero: 1
  offload: false
checkpoint:
  every: 500
  minutes: null
  background: true
  keep: 3
  milestones: []
run:
  dir: null
  seed: 1
  stop_step: null
  stop_minutes: null
  timeout_minutes: 5.0
  patience_minutes: 60.0
  track: []
