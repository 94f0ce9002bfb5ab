extends: tiny
data:
  split: [98, 2]
train:
  steps: 1200
