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
- A list is `[1, 0]` or `1,0`, and `null` unsets a key. Every value is text until its key gives it a type.
- An unknown or repeated key is refused. A file is UTF-8, or UTF-16 with a byte-order mark, of at most 1 MiB,
  nested at most 8 deep."""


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
