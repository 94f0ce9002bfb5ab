# ModernBERT-large as it was released, with 4 decoder layers, on modernbert-base's recipe at a lower peak rate.
extends: modernbert-base
model:
  layers: 28
  hidden: 1024
  mlp: 2624
decoder:
  layers: 4
optimizer:
  lr: 5e-4
  weight_decay: 0.02
