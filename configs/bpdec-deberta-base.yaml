# BPDec on DeBERTa-v3-base's shape.
extends: bpdec-base
model:
  family: deberta
