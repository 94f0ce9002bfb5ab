# BPDec with whole words masked.
extends: bpdec-base
objective:
  unit: word
