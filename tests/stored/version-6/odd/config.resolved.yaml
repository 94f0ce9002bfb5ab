data:
  train:
  - /example/data
  temperature: null
  valid: null
  split:
  - 90.0
  - 10.0
  split_by: spread
  tokenizer: null
  seq_len: 32
  format: full-sentences
  short_share: 0.1
  skip: []
  cache: null
model:
  family: modern
  layers: 4
  hidden: 16
  heads: 4
  mlp: 16
  max_positions: 512
  export_as: none
  norm: rms_norm
  pre_norm: null
  norm_eps: 0.0001
  embedding_norm: false
  first_attention_norm: true
  activation: silu
  gated_mlp: null
  attention_bias: true
  mlp_bias: true
  norm_bias: null
  lm_head_bias: true
  logit_bias: false
  kv_heads: 2
  head_dim: null
  scale_attention: null
  positions: null
  relative_terms: null
  relative_bucketing: null
  relative_buckets: null
  relative_distance: null
  relative_norm: null
  share_relative_projections: null
  conv_kernel: null
  conv_activation: null
  rope_theta: 777.0
  local_rope_theta: 55.0
  window: 6
  layer_types:
  - local
  - global
  token_types: 2
  embedding_size: 8
  lm_head: two_layer
  lm_head_size: 12
  head_activation: relu
  tie_embeddings: false
  scale_logits: null
  layer_groups: 1
  layers_per_group: 2
  dropout: 0.1
  kernels: auto
  init_from: null
  new_tokenizer: false
  grow: false
  init_step: null
  init_with: []
decoder:
  kind: bpdec
  layers: 1
  unmask:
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
  unit: token
  ngram_words: 3
  span_words: 10
  span_p: 0.2
  direction: forward
  suffix: 1.0
  mean_span: 3.0
  most_spans: 5
  growth: 1.0
  mode_token: null
  head: null
  distill: true
  hide: targets
  handover: 0.1
  handover_every: 20
  static_copies: 0
  pair: none
  mixture: {}
  export_head: null
  discriminator_weight: 10.0
generator:
  layers: null
  hidden: null
  sharing: gdes
  init_from: null
distill:
  teacher: null
  weight: 0.5
  temperature: 1.0
train:
  steps: 6
  tokens: null
  epochs: null
  global_batch: 8
  batch_tokens: null
  initial_batch: 0
  batch_increment: 0
  batch_rampup: 0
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
  warmup: 0.05
  cooldown: 0.3
  cooldown_shape: linear
  final_lr: 0.0
  clip: 1.0
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-06
  weight_decay: 0.01
  muon_rms: 0.2
  muon_momentum: 0.95
  muon_iterations: 5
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
  keep_best: 0
  best_metric: valid_export_loss
score:
  tasks: {}
  data: []
  at: checkpoints
  backlog: 4
  start: true
  threads: 1
  gpu: null
  slurm: null
run:
  dir: null
  seed: 0
  start_phase: null
  stop_step: 3
  stop_minutes: null
  timeout_minutes: 5.0
  patience_minutes: 60.0
  track: []
