# BPDec on three samples in four, and a causal LM on the fourth.
extends: bpdec-base
objective:
  mixture: {mlm: 3, causal: 1}
