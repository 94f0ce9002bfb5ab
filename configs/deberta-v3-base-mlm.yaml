# DeBERTa-v3-base's shape, trained by plain masked language modelling. The baseline for bpdec-deberta-base.
extends: bert-base
model:
  family: deberta
