"""`evaluate retrieval` beside sentence-transformers with trec_eval, and its memory as the corpus grows.

python -m benchmarks.retrieval MODEL BEIR_FOLDER
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import pytrec_eval
from sentence_transformers import SentenceTransformer

from benchmarks.task_data import write_lines
from megabpdec.scoring.evaluations import evaluate_encoder

SMALL_MODEL, CORPUS_SIZES = "google/bert_uncased_L-2_H-128_A-2", (20_000, 200_000)


def read_texts(path):
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return {row["_id"]: f"{row.get('title', '')} {row['text']}".strip() for row in rows}


def peer(name, folder):
    corpus, queries, grades = read_texts(folder / "corpus.jsonl"), read_texts(folder / "queries.jsonl"), {}
    for query, document, grade in map(str.split, (folder / "qrels/test.tsv").read_text().splitlines()[1:]):
        grades.setdefault(query, {})[document] = int(grade)
    model, ids = SentenceTransformer(name), list(corpus)
    scores = model.similarity(model.encode_query(list(queries.values())), model.encode_document(list(corpus.values())))
    best = zip(queries, *(part.tolist() for part in scores.topk(min(100, len(ids)))), strict=True)
    run = {query: {ids[at]: value for value, at in zip(values, places, strict=True)} for query, values, places in best}
    by_query = pytrec_eval.RelevanceEvaluator(grades, {"ndcg_cut.10"}).evaluate(run)
    return 100 * fmean(each["ndcg_cut_10"] for each in by_query.values())


def peak_megabytes(size):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_lines(folder / "corpus.jsonl", ({"_id": number, "text": f"number {number}"} for number in range(size)))
        write_lines(folder / "queries.jsonl", ({"_id": number, "text": f"{number}?"} for number in range(100)))
        (folder / "qrels").mkdir()
        (folder / "qrels/test.tsv").write_text("".join(f"{number}\t{number}\t1\n" for number in range(100)))
        line = [sys.executable, "-m", "megabpdec", "evaluate", "retrieval", "--model", SMALL_MODEL, "--data", folder]
        _, status, usage = os.wait4(subprocess.Popen(line, stdout=subprocess.DEVNULL).pid, 0)
        assert status == 0
        return usage.ru_maxrss / 1024


def main(name, folder):
    for size in CORPUS_SIZES:  # first, since a child's peak starts from its parent's size
        print(f"{size:,} documents: a peak of {peak_megabytes(size):,.0f} MiB")
    sides = {"ours": lambda: evaluate_encoder("retrieval", name, folder).score, "peer": lambda: peer(name, folder)}
    for side in ("peer", "ours"):  # ours last, since it changes how the process's allocator behaves
        began = time.perf_counter()
        print(f"{side}: nDCG@10 {sides[side]():.4f} in {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
