# DeBERTa-v2-xlarge: a convolution beside the first layer, n-gram masking, and the enhanced mask decoder.
extends: emd-base
model:
  family: deberta
  layers: 24
  hidden: 1536
  conv_kernel: 3
objective:
  unit: ngram
