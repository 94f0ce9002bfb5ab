extends: tiny
data:
  split: [98, 2]
  split_by: end  # collect_text.py has already shuffled the text
train:
  steps: 1200
