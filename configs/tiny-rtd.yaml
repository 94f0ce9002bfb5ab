# Replaced-token detection that learns in minutes on a laptop. A discriminator this small needs the convolution, which
# shows each token its neighbours from the first step.
extends: tiny
model:
  family: deberta
  relative_buckets: 16
  relative_distance: 64
  conv_kernel: 3
decoder:
  layers: 0
objective:
  kind: rtd
train:
  steps: 1000
optimizer:
  lr: 1e-3
