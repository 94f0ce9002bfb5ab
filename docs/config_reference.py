"""Prints docs/config.md from the schema. `make docs` runs it, and a test checks that the page is current."""

import json
from typing import Any

from megabpdec.config import Config

INTRODUCTION = """# Settings

`train` and `preview` take a preset's name or a YAML file, and then `key=value` overrides.

```yaml
extends: bpdec-base        # a preset, or a file beside this one
data:
  train: data/wiki
  split: 949,50,1
optimizer:
  lr: 2e-4
```

- The presets are in [configs/](../configs). The defaults below apply where neither they nor you set a key.
- Paths in settings are relative to the folder that the command runs in.
- A list is `[1, 0]` or `1,0`. `null` unsets a key, empties a list, and turns off what 0 turns off. Every value is
  text until its key gives it a type, and a count may be written as `1e5`.
- Where a key takes steps or a share of the run, `1` is one step and `1.0` is the whole run.
- An unknown or repeated key is refused. A file is UTF-8, or UTF-16 with a byte-order mark, of at most 1 MiB with
  its aliases expanded, and nested at most 8 deep.
- A batch has at most 1,048,576 rows, and a row as many tokens. An encoder or a decoder has at most 1,024 layers, and a
  width of at most 65,536. A model or a batch that can't fit in the job's memory is refused before it is built."""


def shown(default: Any) -> str:
    return "" if default in (None, []) else f"`{default if isinstance(default, str) else json.dumps(default)}`"


print(INTRODUCTION)
for name, section in Config():
    print(f"\n## {name}\n")
    if section.__doc__:
        print(f"{section.__doc__}\n")
    print("| Key | Default | Meaning |\n|---|---|---|")
    for key, field in type(section).model_fields.items():
        print(f"| `{key}` | {shown(field.default)} | {' '.join(str(field.description).split())} |")
