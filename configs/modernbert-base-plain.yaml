# The baseline for modernbert-base: the same run as plain masked language modelling.
extends: modernbert-base
decoder:
  layers: 0
objective:
  hide: none
