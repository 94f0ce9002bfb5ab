extends: tiny
data:
  split: [98, 2]
  split_by: end  # the text is shuffled already
train:
  steps: 1200
