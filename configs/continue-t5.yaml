# Continues a whole T5 by span corruption. Name it with model.init_from, which also sets the decoder's depth.
extends: continue
decoder:
  kind: cross
objective:
  kind: span
