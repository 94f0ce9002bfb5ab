# XLNet's permutation LM, without its memory and its relative attention.
extends: bert-base
objective:
  kind: permutation
