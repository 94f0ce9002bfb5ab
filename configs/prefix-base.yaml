# PrefixLM: the start of a sequence is seen whole, and the rest is predicted.
extends: bert-base
objective:
  kind: prefix
