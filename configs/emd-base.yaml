# DeBERTa's enhanced mask decoder, without its disentangled attention.
extends: bert-base
decoder:
  kind: emd
  layers: 2
