"""Released models on real data. docs/measurements.md has the same on the whole of SQuAD's dev set."""

import csv
import json

import pytest
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer

from benchmarks.task_data import read_articles, write_beir, write_pairs
from megabpdec.embeddings.contrastive import finetune_embed
from megabpdec.scoring.evaluations import evaluate_encoder
from tests.embeddings.test_retrieval import expected_scores

pytestmark = pytest.mark.slow

MINILM, BERT_TINY = "sentence-transformers/all-MiniLM-L6-v2", "google/bert_uncased_L-2_H-128_A-2"


@pytest.fixture(scope="module")
def articles(shared_data):
    return read_articles(shared_data / "squad/dev-v1.1.json.gz")


def test_minilm_on_sts_b(shared_data):
    with (shared_data / "glue/STS-B/dev.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    theirs = SentenceTransformer(MINILM)
    first, second = (theirs.encode([row[key] for row in rows]) for key in ("sentence1", "sentence2"))
    expected = spearmanr(theirs.similarity_pairwise(first, second), [float(row["score"]) for row in rows]).statistic
    found = evaluate_encoder("similarity", MINILM, shared_data / "glue")
    assert (found.score, found.counts) == (pytest.approx(100 * expected, abs=0.02), {"examples": 1500})


def test_minilm_on_squad(articles, tmp_path):
    write_beir([{"paragraphs": article["paragraphs"][:12]} for article in articles[10:14]], tmp_path)
    corpus, queries = (
        {row["_id"]: row["text"] for row in map(json.loads, (tmp_path / name).read_text().splitlines())}
        for name in ("corpus.jsonl", "queries.jsonl")
    )
    judgements = [line.split("\t") for line in (tmp_path / "qrels/test.tsv").read_text().splitlines()[1:]]
    expected = expected_scores(
        SentenceTransformer(MINILM), corpus, queries, {query: {id: 1} for query, id, _ in judgements}
    )
    assert evaluate_encoder("retrieval", MINILM, tmp_path).as_json() == pytest.approx(expected, abs=0.1)


def test_contrastive_training_helps_on_other_articles(articles, tmp_path):
    write_pairs(articles[:30], tmp_path / "train.jsonl")
    write_pairs(articles[30:31], tmp_path / "dev.jsonl")
    write_beir(articles[44:], tmp_path)
    options = ["optimizer.lr=5e-4", "train.steps=25", "data.seq_len=128", "model.dropout=0", "train.precision=fp32"]
    finetune_embed(BERT_TINY, tmp_path, tmp_path / "model", options)
    before, after = (
        evaluate_encoder("retrieval", str(model), tmp_path, ["data.seq_len=128"])
        for model in (BERT_TINY, tmp_path / "model")
    )
    assert after.score > before.score + 5
