"""The speed of `megabpdec preprocess` against the bare tokenizer on the same cores, and its peak memory.

    python benchmarks/preprocess.py corpus/*.jsonl.gz --tokenizer NAME_OR_DIR

The documents of the gzipped JSON Lines files are repeated up to each size. `preprocess` is timed as a whole
command, from starting Python to the synced files. The bare tokenizer is timed only inside its fastest batch
call, on the same documents already in memory, just before and just after.

With --formats, it instead saves the documents in each input format, once at the first size and once ten times
over, and prints the CPU time and peak memory of one worker. --baseline adds the CPU time of another checkout.
"""

import argparse
import csv
import gzip
import html
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from multiprocessing.pool import Pool
from pathlib import Path

from megabpdec.data.tokenizer import load_tokenizer

BARE_BATCH = 128  # documents
BARE_MEGABYTES = 75  # the bare rate doesn't depend on the corpus's size
BATCH_ROWS = 100  # in Parquet and Arrow, where memory grows with the batch
FORMATS = ["txt", "txt.gz", "jsonl", "jsonl.gz", "json", "json.gz", "csv", "csv.gz", "parquet"]
FORMATS += ["tsv", "arrow", "wiki", "tar", "tar.gz", "zip"]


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


def time_command(arguments: list[str], megabytes: float, checkout: Path | None = None) -> tuple[float, float, float]:
    """Seconds on the clock and of CPU, for each MB, and the peak memory in MB."""
    clock = time.perf_counter()
    command = [sys.executable, "-m", "megabpdec", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=checkout)  # `-m` looks in `cwd` first
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("preprocess failed")
    seconds, cpu = time.perf_counter() - clock, usage.ru_utime + usage.ru_stime
    return seconds / megabytes, cpu / megabytes, usage.ru_maxrss * 1024 / 1e6


def save_texts(texts: list[str], path: Path) -> None:
    """Save the documents in the format that the path's suffix names."""
    rows = [{"id": number, "text": text} for number, text in enumerate(texts)]
    match path.suffix:
        case ".gz":
            save_texts(texts, path.with_suffix(""))
            with path.with_suffix("").open("rb") as plain, gzip.open(path, "wb", compresslevel=1) as packed:
                shutil.copyfileobj(plain, packed)
        case ".txt":
            path.write_text("\n".join(texts), encoding="utf-8")
        case ".jsonl":
            path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
        case ".json":
            path.write_text(json.dumps(rows, ensure_ascii=False), encoding="utf-8")
        case ".csv" | ".tsv":
            with path.open("w", encoding="utf-8", newline="") as file:
                writer = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
                writer.writerows([("id", "text"), *enumerate(texts)])
        case ".wiki":
            articles = (f'<doc id="1" url="" title="">\n{html.escape(text, quote=False)}\n</doc>\n' for text in texts)
            path.write_text("".join(articles), encoding="utf-8")
        case ".tar":
            with tarfile.open(path, "w") as archive:
                for number, data in enumerate(map(str.encode, texts)):
                    header = tarfile.TarInfo(f"{number}.txt")
                    header.size = len(data)
                    archive.addfile(header, io.BytesIO(data))
        case ".zip":
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zip_file:
                for number, text in enumerate(texts):
                    zip_file.writestr(f"{number}.txt", text)
        case _:
            save_columns(rows, path)


def save_columns(rows: list[dict], path: Path) -> None:
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist(rows)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=BATCH_ROWS)
    else:
        with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, BATCH_ROWS)


def save_corpus(files: list[Path], megabytes: float, repeats: int, path: Path) -> None:
    """Repeating the same text keeps the cache of words at one size, so that only reading could add memory."""
    save_texts(list(documents(files, megabytes)) * repeats, path)


def compare_formats(options: argparse.Namespace, helper: Pool, command: list[str], scratch: Path) -> None:
    """The baseline runs at the same time on the same core, so that other load on the machine slows both alike."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    megabytes = options.megabytes[0]
    print(f"| Format | Peak MB at {megabytes:g} MB | At {10 * megabytes:g} MB | CPU seconds | Of the baseline |")
    print("|---|---|---|---|---|")
    for suffix in options.formats or FORMATS:
        corpus = scratch / f"corpus.{suffix}"
        arguments = [*command, str(corpus), "--workers=1"]
        helper.apply(save_corpus, (options.files, megabytes, 1, corpus))
        _, _, small_peak = time_command(arguments, 1)
        helper.apply(save_corpus, (options.files, megabytes, 10, corpus))
        with ThreadPoolExecutor(1) as beside:
            other = [*arguments, f"--output={scratch}/baseline"]
            running = beside.submit(time_command, other, 1, options.baseline) if options.baseline else None
            _, cpu, peak = time_command(arguments, 1)
        baseline = f"{running.result()[1]:.2f}" if running else ""
        print(f"| {suffix} | {small_peak:.0f} | {peak:.0f} | {cpu:.2f} | {baseline} |", flush=True)
        corpus.unlink()


def compare_with_bare(options: argparse.Namespace, helper: Pool, command: list[str], scratch: Path) -> None:
    corpus, tokenizer = scratch / "corpus.jsonl", scratch / "tokenizer"
    print("| Text, MB | Bare, MB/s | preprocess, MB/s | Ratio | Ratio by CPU time | Peak memory, MB |")
    print("|---|---|---|---|---|---|")
    for megabytes in options.megabytes:
        with corpus.open("w", encoding="utf-8") as file:
            for text in documents(options.files, megabytes):
                print(json.dumps({"text": text}, ensure_ascii=False), file=file)
        before = helper.apply(time_bare, (tokenizer, options.files, megabytes))
        clock, cpu, peak = time_command([*command, str(corpus)], megabytes)
        after = helper.apply(time_bare, (tokenizer, options.files, megabytes))
        bare_clock, bare_cpu = ((first + second) / 2 for first, second in zip(before, after, strict=True))
        print(
            f"| {megabytes:g} | {1 / bare_clock:.2f} | {1 / clock:.2f} | {bare_clock / clock:.0%} "
            f"| {bare_cpu / cpu:.0%} | {peak:.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[75, 750])
    parser.add_argument("--split-sentences", action="store_true")
    parser.add_argument("--formats", nargs="*", choices=FORMATS, help="Default: all of them.")
    parser.add_argument("--baseline", type=Path, help="A built checkout of another version.")
    options = parser.parse_args()

    print(f"{len(os.sched_getaffinity(0))} cores, {options.tokenizer}")
    # Heavy work goes to a helper process, because a child's peak memory starts from its parent's.
    with tempfile.TemporaryDirectory() as folder, get_context("spawn").Pool(1) as helper:
        scratch = Path(folder)
        helper.apply(save_tokenizer, (options.tokenizer, scratch / "tokenizer"))
        command = ["preprocess", f"--tokenizer={scratch}/tokenizer", f"--output={scratch}/tokens", "--overwrite"]
        command += ["--split-sentences"] if options.split_sentences else []
        compare = compare_with_bare if options.formats is None else compare_formats
        compare(options, helper, command, scratch)


if __name__ == "__main__":
    main()
