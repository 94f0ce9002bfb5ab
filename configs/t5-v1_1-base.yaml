# T5 1.1's changes to t5-base: GeGLU, an output matrix of its own, and no dropout in pretraining.
extends: t5-base
model:
  mlp: 2048
  gated_mlp: true
  activation: gelu_pytorch_tanh
  tie_embeddings: false
  scale_logits: false
  dropout: 0
