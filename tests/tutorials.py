"""Runs a page of the manual as written.

Its `sh` and `python` blocks run in order. A `yaml` block is saved under the name in its first line. Other blocks are
skipped.
"""

import csv
import gzip
import json
import re
import shutil
import subprocess
from pathlib import Path

import transformers

from tests.convert.helpers import hf_model
from tests.jobs import free_port

ROOT = Path(__file__).parents[1]

# Shell functions that shrink the page's runs to a few steps, by appending settings that override the page's.
AT_TOY_SIZE = """
set -eu
short="train.steps=3 train.global_batch=4 train.validate_rows=4 train.precision=fp32 optimizer.warmup=0"
megabpdec() {
    case $1 in
    train) command megabpdec "$@" $short ;;
    finetune) command megabpdec "$@" train.steps=2 ;;
    *) command megabpdec "$@" ;;
    esac
}
deepspeed() {
    [[ "$1 $2" == "--num_gpus 8" ]]
    DS_ACCELERATOR=cpu command deepspeed --num_gpus 2 --master_port "$PORT" "${@:3}" \\
        $short model.layers=1 model.hidden=64
}
"""


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def follow(page, folder, environment):
    """Runs the page's code blocks in `folder`, and returns their standard output."""
    printed = ""
    for language, code in blocks_of(ROOT / page):
        if language == "yaml":
            (folder / re.match(r"# (\S+)", code)[1]).write_text(code)
        elif language in ("sh", "python"):
            program = {"sh": ["bash", "-c", AT_TOY_SIZE + code], "python": ["python", "-c", code]}[language]
            variables = environment | {"PORT": str(free_port())}
            done = subprocess.run(program, cwd=folder, env=variables, capture_output=True, text=True)
            assert done.returncode == 0, code + done.stdout + done.stderr
            printed += done.stdout
    return printed


def newcomers_folder(folder, manual):
    """Fills `folder` with the files that the pages expect their reader to have."""
    (folder / "corpus").mkdir(parents=True)
    shutil.copy(manual / "text.jsonl", folder / "corpus")
    shutil.copytree(ROOT / "examples", folder / "examples")
    lines = (manual / "text.jsonl").read_text().splitlines()
    (folder / "labelled").mkdir()
    for split, part, some in (("train", "train", lines[:200]), ("dev", "valid", lines[200:240])):
        (folder / f"novels-{part}.jsonl.gz").write_bytes(gzip.compress("\n".join(some).encode()))
        texts = [json.loads(line)["text"] for line in some]
        with (folder / f"labelled/{split}.csv").open("w") as file:
            csv.writer(file).writerows(
                [("text", "label"), *((text, "long" if text[200:] else "short") for text in texts)]
            )

    released = folder / "answerdotai/ModernBERT-base"  # a local folder takes precedence over a Hub name
    tokenizer = transformers.AutoTokenizer.from_pretrained(manual / "tokenizer")
    hf_model("modernbert", vocab_size=len(tokenizer)).save_pretrained(released)
    tokenizer.save_pretrained(released)
    return folder
