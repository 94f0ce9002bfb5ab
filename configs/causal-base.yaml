# A left-to-right language model.
extends: bert-base
objective:
  kind: causal
