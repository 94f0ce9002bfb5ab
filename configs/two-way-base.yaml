# ELMo's objective: each sequence is read forwards and backwards, here by one stack.
extends: causal-base
objective:
  direction: both
