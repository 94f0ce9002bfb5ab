# T5's span corruption in a single stack. The tokenizer needs --sentinels 100.
extends: bert-base
objective:
  kind: span
