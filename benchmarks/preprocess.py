"""The speed of `megabpdec preprocess` against the bare tokenizer on the same cores, and its peak memory.

    python benchmarks/preprocess.py corpus/*.jsonl.gz --tokenizer NAME_OR_DIR

The documents of the gzipped JSON Lines files are repeated up to each size. `preprocess` is timed as a whole
command, from starting Python to the synced files. The bare tokenizer is timed only inside its fastest batch
call, on the same documents already in memory, just before and just after.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

from megabpdec.data.tokenizer import load_tokenizer

BARE_BATCH = 128  # documents
BARE_MEGABYTES = 75  # the bare rate doesn't depend on the corpus's size


def documents(files: list[Path], megabytes: float) -> Iterator[str]:
    size = 0
    for path in cycle(files):
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            for line in lines:
                text = json.loads(line)["text"]
                yield text
                size += len(text.encode())
                if size >= megabytes * 1e6:
                    return


def save_tokenizer(name: str, folder: Path) -> None:
    load_tokenizer(name).save(folder)


def time_bare(folder: Path, files: list[Path], megabytes: float) -> tuple[float, float]:
    """Seconds on the clock and of CPU, for each MB."""
    backend = load_tokenizer(str(folder)).backend
    megabytes = min(megabytes, BARE_MEGABYTES)
    texts = iter(list(documents(files, megabytes)))
    clock, cpu = time.perf_counter(), time.process_time()
    while batch := list(islice(texts, BARE_BATCH)):
        backend.encode_batch_fast(batch, add_special_tokens=False)
    return (time.perf_counter() - clock) / megabytes, (time.process_time() - cpu) / megabytes


def time_command(arguments: list[str], megabytes: float) -> tuple[float, float, float]:
    """Seconds on the clock and of CPU, for each MB, and the peak memory in MB."""
    clock = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "megabpdec", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("preprocess failed")
    seconds, cpu = time.perf_counter() - clock, usage.ru_utime + usage.ru_stime
    return seconds / megabytes, cpu / megabytes, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[75, 750])
    parser.add_argument("--split-sentences", action="store_true")
    options = parser.parse_args()

    print(f"{len(os.sched_getaffinity(0))} cores, {options.tokenizer}")
    print("| Text, MB | Bare, MB/s | preprocess, MB/s | Ratio | Ratio by CPU time | Peak memory, MB |")
    print("|---|---|---|---|---|---|")
    # Heavy work goes to a helper process, because a child's peak memory starts from its parent's.
    with tempfile.TemporaryDirectory() as scratch, get_context("spawn").Pool(1) as helper:
        corpus, tokenizer, output = (Path(scratch) / name for name in ("corpus.jsonl", "tokenizer", "tokens"))
        helper.apply(save_tokenizer, (options.tokenizer, tokenizer))
        command = ["preprocess", str(corpus), f"--tokenizer={tokenizer}", f"--output={output}", "--overwrite"]
        command += ["--split-sentences"] if options.split_sentences else []
        for megabytes in options.megabytes:
            with corpus.open("w", encoding="utf-8") as file:
                for text in documents(options.files, megabytes):
                    print(json.dumps({"text": text}, ensure_ascii=False), file=file)
            before = helper.apply(time_bare, (tokenizer, options.files, megabytes))
            clock, cpu, peak = time_command(command, megabytes)
            after = helper.apply(time_bare, (tokenizer, options.files, megabytes))
            bare_clock, bare_cpu = ((first + second) / 2 for first, second in zip(before, after, strict=True))
            print(
                f"| {megabytes:g} | {1 / bare_clock:.2f} | {1 / clock:.2f} | {bare_clock / clock:.0%} "
                f"| {bare_cpu / cpu:.0%} | {peak:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
