# ALBERT's objective on BERT's architecture: n-grams masked, and sentence-order prediction.
extends: bert-base
data:
  format: segment-pair
objective:
  unit: ngram
  pair: sop
