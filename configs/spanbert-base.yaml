# SpanBERT's masking, without its span boundary loss.
extends: bert-base
data:
  format: doc-sentences
objective:
  unit: span
