# The baseline for modernbert-large: the same run as plain masked language modelling.
extends: modernbert-large
decoder:
  layers: 0
objective:
  hide: none
