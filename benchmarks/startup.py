"""How long `train` takes to start and to resume as a dataset grows.

    python benchmarks/startup.py

Each cell gives the time from starting the command until one step of `tiny` is reported, and the resident memory
then: the process's own + pages of mapped files (libraries, the dataset, the index), which the system can take back.
The tokens are a sparse file of zeros, in sentences of 50 and documents of 20 sentences.
The index needs 12 bytes of disk for each sentence. It runs on Linux.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from hashlib import sha256
from pathlib import Path

import numpy as np

from megabpdec.bench.workload import make_synthetic_tokenizer
from megabpdec.data.indexed_dataset import MAGIC, MEGATRON_HEADER

SENTENCE, DOCUMENT = 50, 20
LATE_STEP = 50_000_000  # with 32 samples of 512 tokens, near a trillion tokens
CHUNK = 1_000_000


def make_sparse(prefix: Path, tokens: float) -> None:
    documents = int(tokens) // (SENTENCE * DOCUMENT)
    sentences = documents * DOCUMENT
    with prefix.with_suffix(".bin").open("wb") as file:
        file.truncate(2 * SENTENCE * sentences)
    with prefix.with_suffix(".idx").open("wb") as file:
        file.write(MEGATRON_HEADER.pack(MAGIC, 1, 8, sentences, documents + 1))
        chunks = [range(first, min(first + CHUNK, sentences)) for first in range(0, sentences, CHUNK)]
        file.writelines(np.full(len(chunk), SENTENCE, "<i4").data for chunk in chunks)
        file.writelines((2 * SENTENCE * np.arange(chunk.start, chunk.stop, dtype="<i8")).data for chunk in chunks)
        file.write((DOCUMENT * np.arange(documents + 1, dtype="<i8")).data)
    os.sync()


def pretend_to_be_at(step: int, run: Path) -> None:
    newest = max((run / "checkpoints").iterdir())
    before = (newest / "checkpoint.json").read_bytes()
    record = json.loads(before)
    record["progress"]["step"] = step
    (newest / "checkpoint.json").write_bytes(after := json.dumps(record).encode())
    checksums = newest / "checksums.sha256"
    checksums.write_text(checksums.read_text().replace(sha256(before).hexdigest(), sha256(after).hexdigest()))
    newest.rename(newest.with_name(f"step-{step:08}"))


def one_step(folder: Path, run: str, step: int) -> str:
    paths = {"data.train": "data", "data.tokenizer": "tokenizer", "data.cache": "cache", "run.dir": run}
    settings = [f"{key}={folder / name}" for key, name in paths.items()]
    settings += ["data.seq_len=512", "train.micro_batch=2", f"train.steps={2 * LATE_STEP}", f"run.stop_step={step}"]
    began, figures, messages = time.perf_counter(), None, []
    command = [sys.executable, "-m", "megabpdec", "train", "tiny", *settings]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            messages.append(line)
            if f"training: {step:,} of " in line and not figures:
                figures = f"{time.perf_counter() - began:.1f} s, {resident(process.pid)}"
    if process.returncode or not figures:
        sys.exit("".join(messages))
    return figures


def resident(pid: int) -> str:
    status = Path(f"/proc/{pid}/status").read_text()
    own, mapped = (int(re.search(rf"{key}:\s*(\d+)", status)[1]) * 1024 / 1e6 for key in ("RssAnon", "RssFile"))
    return f"{own:.0f} + {mapped:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=float, nargs="+", default=[5e8, 5e9])
    options = parser.parse_args()
    print(f"| Tokens | First start | Index and hash cached | Resuming at step 2 | At step {LATE_STEP + 1:,} |")
    print("|---|---|---|---|---|")
    for tokens in options.tokens:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            make_synthetic_tokenizer(folder / "tokenizer")
            make_sparse(folder / "data", tokens)
            figures = [one_step(folder, "first", 1), one_step(folder, "second", 1), one_step(folder, "second", 2)]
            pretend_to_be_at(LATE_STEP, folder / "second")
            figures.append(one_step(folder, "second", LATE_STEP + 1))
            print(f"| {tokens:,.0f} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
