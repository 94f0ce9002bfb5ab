# CM3: a causal model that also learns to fill gaps. The tokenizer needs --sentinels 6.
extends: bert-base
objective:
  kind: cm3
