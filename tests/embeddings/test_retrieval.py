"""Retrieval scores, against trec_eval."""

import gzip
import random
import shutil
import tracemalloc
from statistics import fmean

import pytest
import pytrec_eval
import torch
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer

from megabpdec.embeddings import ranking
from megabpdec.errors import UserError
from megabpdec.scoring.evaluations import evaluate_encoder
from tests.jobs import command
from tests.task_files import paragraphs, some_words, write_retrieval_set

TREC_NAMES = {"ndcg_at_10": "ndcg_cut_10", "recall_at_10": "recall_10", "recall_at_100": "recall_100"}


def trec_eval(grades, run):
    """Our metrics for each query. A reciprocal rank below a tenth is from beyond rank 10."""
    by_query = pytrec_eval.RelevanceEvaluator(grades, {"ndcg_cut.10", "recall.10,100", "recip_rank"}).evaluate(run)
    return {
        query: {ours: found[name] for ours, name in TREC_NAMES.items()}
        | {"mrr_at_10": found["recip_rank"] * (found["recip_rank"] > 0.099)}
        for query, found in by_query.items()
    }


def expected_scores(model, corpus, queries, grades, without=lambda query, document: False):
    """Each distinct text is embedded once, so that copies tie exactly."""
    distinct = sorted(set(corpus.values()))
    scores = model.similarity(model.encode_query(list(queries.values())), model.encode_document(distinct)).tolist()
    column = {text: index for index, text in enumerate(distinct)}
    run = {
        query: {id: row[column[text]] for id, text in corpus.items() if not without(query, id)}
        for query, row in zip(queries, scores, strict=True)
    }
    by_query = list(trec_eval(grades, run).values())
    means = {name: 100 * fmean(each[name] for each in by_query) for name in by_query[0]}
    return means | {"score": means["ndcg_at_10"], "examples": len(by_query), "documents": len(corpus)}


@given(st.data())
def test_ranks_and_metrics_are_trec_evals_with_many_ties(data):
    ids = data.draw(st.lists(st.text("aB1é", min_size=1, max_size=4), min_size=2, max_size=30, unique=True))
    scores = {id: float(data.draw(st.integers(0, 3))) for id in ids}
    grades = data.draw(st.dictionaries(st.sampled_from([*ids, "absent"]), st.integers(-1, 3))) | {ids[0]: 2}
    relevant = sorted(id for id in ids if grades.get(id, 0) > 0)

    def chunk(some):
        return torch.tensor([[scores[id]] for id in some]), torch.tensor([ids.index(id) for id in some])

    task = ranking.RetrievalSet({"q": ""}, {"q": grades}, dict.fromkeys(relevant, ""), list, len(ids))
    counter = ranking.RankCounter(task, "dot", torch.ones(1, 1), *chunk(relevant))
    for start in range(0, len(ids), 7):
        counter.add(ids[start : start + 7], *chunk(ids[start : start + 7]))
    ranks = {document: ahead + 1 for (_, document), ahead in zip(counter.pairs, counter.ahead.tolist(), strict=True)}
    assert ranking.query_metrics(grades, ranks) == pytest.approx(trec_eval({"q": grades}, {"q": scores})["q"])


@pytest.fixture(scope="module")
def awkward(manual):
    """Graded judgements, copies of documents, and every kind of query or judgement that lacks its other half."""
    draw, texts = random.Random(1), paragraphs(manual, 120)
    corpus = {str(number): text for number, text in enumerate(draw.sample(texts + texts[:30] * 2, 180))}
    queries = {f"q{id}": some_words(corpus[id], draw) for id in list(corpus)[:50]}
    grades = {
        query: {id: draw.randint(-1, 3) for id in draw.sample(list(corpus), 12)} | {query[1:]: draw.randint(1, 3)}
        for query in list(queries)[:45]
    }
    grades["q0"], grades["unasked"] = {"1": 0}, {"1": 1}
    grades["q1"]["not in the corpus"] = 3
    return corpus, queries, grades


def test_a_search_in_many_chunks_on_one_rank_and_on_two(encoder, awkward, tmp_path, monkeypatch, caplog):
    expected, folder = expected_scores(SentenceTransformer(encoder), *awkward), write_retrieval_set(tmp_path, *awkward)
    shared = command("evaluate", "retrieval", "--model", encoder, "--data", folder, "--json", ranks=2).json()
    monkeypatch.setattr(ranking, "CHUNK_DOCUMENTS", 3)
    monkeypatch.setattr(ranking, "MAX_COMPARISONS", 500)
    assert evaluate_encoder("retrieval", encoder, folder).as_json() == pytest.approx(expected)
    assert shared == pytest.approx(expected) and expected["examples"] == 45
    assert "lacks 1 of the 46 queries: 'unasked'" in caplog.text and "'not in the corpus'" in caplog.text


def test_a_query_does_not_retrieve_its_own_entry_but_an_equal_id_alone_means_nothing(encoder, manual, tmp_path):
    corpus = {str(number): text for number, text in enumerate(paragraphs(manual, 6))}
    queries, grades = {"0": corpus["0"], "1": corpus["1"][:30]}, {"0": {"2": 1}, "1": {"3": 1}}
    expected = expected_scores(SentenceTransformer(encoder), corpus, queries, grades, lambda *both: both == ("0", "0"))
    found = evaluate_encoder("retrieval", encoder, write_retrieval_set(tmp_path, corpus, queries, grades))
    assert found.as_json() == pytest.approx(expected)


def test_nothing_is_kept_of_the_corpus(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "CHUNK_DOCUMENTS", 50)

    def peak(size):
        corpus = {str(number): f"name {number}{' ' * 4000}class" for number in range(size)}
        write_retrieval_set(tmp_path, corpus, {"q": "name"}, {"q": {"0": 1}})
        tracemalloc.start()
        assert evaluate_encoder("retrieval", encoder, tmp_path).counts["documents"] == size
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1000) > peak(3000) - 1e6  # the extra text alone is 8 MB


def test_files_as_they_are_saved_give_the_same_scores(encoder, tmp_path):
    corpus, queries = {"1": "the name of a class", "2": "an object", "3": ""}, {"7": "name", "8": "object"}
    clean = write_retrieval_set(tmp_path / "clean", corpus, queries, {"7": {"2": 2, "1": 1}, "8": {"3": 1}})
    other = tmp_path / "other"
    (other / "qrels").mkdir(parents=True)
    lines = '{"_id": 1, "title": "the name", "text": "of a class"}\n\n{"id": "2", "title": null, "text": "an object"}\n'
    (other / "corpus.jsonl.gz").write_bytes(gzip.compress(f'{lines}{{"_id": 3, "text": null}}'.encode()))
    (other / "queries.jsonl").write_text((clean / "queries.jsonl").read_text(), "utf-16", newline="\r\n")
    (other / "qrels/dev.tsv").write_text("7\t2\t2.0\n7\t1\t1\n\n8\t3\t1\n7\t1\t1\n", "utf-8-sig")
    found = evaluate_encoder("retrieval", encoder, other, ["data.split=dev"])
    assert found.as_json() == evaluate_encoder("retrieval", encoder, clean).as_json()


@pytest.mark.parametrize(
    ("file", "added", "message"),
    [
        ("corpus.jsonl", '{"_id": "x", "text": "cut', r"corpus.jsonl line 51: .*not one whole JSON"),
        ("corpus.jsonl", '{"_id": "d0", "text": "a"}', "line 51: an earlier document has the id 'd0'"),
        ("corpus.jsonl", '{"_id": "x", "body": "a"}', "line 51: there is no 'text'"),
        ("queries.jsonl", '{"_id": "q0", "text": "a"}', "line 41: an earlier query has the id 'q0'"),
        ("qrels/test.tsv", "q0\td1\t0.5", "line 42: the score '0.5' is not a whole number"),
        ("qrels/test.tsv", "q0\td0\t2", "line 42: an earlier line gives 'd0' another score"),
        ("qrels/test.tsv", "q0\t0\td0\t2", "line 42: the row has 4 fields"),
    ],
)
def test_a_bad_line_is_named_before_the_model_is_opened(task_files, tmp_path, file, added, message):
    folder = shutil.copytree(task_files / "retrieval", tmp_path / "copy")
    (folder / file).write_text((folder / file).read_text() + added + "\n")
    with pytest.raises(UserError, match=message):
        evaluate_encoder("retrieval", "/no/model", folder)


def test_judgements_for_another_corpus_or_split_are_refused(tmp_path):
    write_retrieval_set(tmp_path, {"1": "a"}, {"q": "a"}, {"q": {"01": 1}})
    with pytest.raises(UserError, match="has none of the relevant documents"):
        evaluate_encoder("retrieval", "/no/model", tmp_path)
    with pytest.raises(UserError, match=r"has no dev.tsv. It has test.tsv"):
        evaluate_encoder("retrieval", "/no/model", tmp_path, ["data.split=dev"])
