"""Prints docs/config.md from the schema. `make docs` runs it, and a test checks that the page is current."""

import json
from typing import Any

from megabpdec.config import Config
from megabpdec.config.fields import ChangeRule

INTRODUCTION = """# Settings

`train`, `preview`, `plan` and `slurm` take a preset's name or a YAML file, and then `key=value` overrides.

```yaml
extends: bpdec-base        # a preset, or a file beside this one
data:
  train: data/wiki
  split: 949,50,1
optimizer:
  lr: 2e-4
```

- `megabpdec train --help` lists the presets, which are the files in [configs/](../configs). The defaults below apply
  where neither the preset nor you give a value.
- A preset's model gives way to yours. With `model.init_from`, its sizes and properties don't apply, except the theta
  that a later run's preset sets. With another `model.family`, its properties, `mlp` and `export_as` don't apply. With
  another `model.hidden`, its `mlp` doesn't. Its `generator.layers` and `generator.hidden` give way likewise. If you
  switch `objective.kind` to or from `rtd`, its decoder, `objective.hide` and `objective.mask_share` don't apply.
- Paths are relative to the folder that the command runs in.
- Write a list as `[1, 0]` or `1,0`. A count may be written as `1e5`.
- `null` unsets a setting or empties a list. Where 0 turns something off, `null` does too, except that a
  model's property then has its default.
- Where a setting takes steps or a share of the run, `1` is one step and `1.0` is the whole run. Where it takes
  [tokens or epochs](recipes.md#budgets), write `3B`, `500k tokens` or `0.5 epochs`.
- A config file is UTF-8, or UTF-16 with a byte-order mark. It may be nested 8 levels deep, and may hold 1 MiB once its
  YAML aliases are expanded. An unknown or repeated setting is refused.
- The batch size and the sequence length are at most 1,048,576. An encoder or a decoder has at most 1,024 layers, and a
  hidden size of at most 65,536. A model or a batch that can't fit in memory is refused before it is built.

The column "On resume" says what happens if a setting differs when a run resumes:

- **fixed**: the run refuses to resume.
- **kept**: the run keeps the value that it had, unless you give another on the command line or in your own file.
- **free**: the new value applies. Datasets and the tokenizer may move, but their content and the split can't change.

The column "By phase" marks the settings that each [phase](recipes.md#phases) of a run may change."""


def shown(setting: str, default: Any) -> str:
    if default in (None, []) or setting == "run.dir":  # their descriptions give the default
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def on_resume(rule: ChangeRule) -> str:
    if rule.on_resume == "refuse":
        return "fixed"
    return "kept" if rule.sticky else "free"


rules = Config.change_rules()
print(INTRODUCTION)
for name, section in Config().sections():
    print(f"\n## {name}\n")
    if section.__doc__:
        print(f"{section.__doc__}\n")
    print("| Setting | Default | On resume | By phase | Meaning |\n|---|---|---|---|---|")
    for key, field in type(section).model_fields.items():
        setting, meaning = f"{name}.{key}", " ".join(str(field.description).split())
        when = f"{on_resume(rules[setting])} | {'yes' if rules[setting].by_phase else ''}"
        print(f"| `{key}` | {shown(setting, field.default)} | {when} | {meaning} |")
