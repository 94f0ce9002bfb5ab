# T5's span corruption, with a decoder that attends across to the encoder.
extends: span-base
decoder:
  kind: cross
  layers: 12
