# RoBERTa's base recipe at the large size, with the lower peak rate that is reported for the released model.
extends: roberta-base
model:
  layers: 24
  hidden: 1024
optimizer:
  lr: 4e-4
