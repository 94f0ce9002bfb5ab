# The baseline for bpdec-base: the same run as plain masked language modelling.
extends: bpdec-base
decoder:
  layers: 0
objective:
  hide: none
