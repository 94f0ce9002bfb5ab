"""`finetune embed`, against sentence-transformers' loss and loader."""

import json

import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

from benchmarks.task_data import write_lines
from megabpdec.embeddings import contrastive
from megabpdec.embeddings.contrastive import finetune_embed, read_examples
from megabpdec.errors import UserError
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks.base import TaskExample
from megabpdec.scoring.evaluations import evaluate_encoder
from tests.embeddings.test_embedder import PROMPTS, assert_same_vectors, embedder_of, saved
from tests.jobs import command
from tests.task_files import paragraphs

EXACT = ["model.dropout=0", "train.precision=fp32"]


def loss_and_gradients(embedder, rows):
    examples = [TaskExample("", tuple(row), 1) for row in rows]
    torch.manual_seed(0)
    samples = contrastive._samples(examples, embedder.tokenize)
    loss = embedder._forward_backward(samples, torch.amp.GradScaler(enabled=False))
    return loss.item(), {
        name: each.grad for name, each in embedder.model.encoder.named_parameters() if each.grad is not None
    }


@pytest.mark.parametrize("columns", [2, 3])
@pytest.mark.parametrize("micro_batch", [32, 2])
def test_the_loss_and_its_gradients_are_those_of_multiple_negatives_ranking(encoder, manual, columns, micro_batch):
    texts = paragraphs(manual, 15)
    by_column = [[text[:25] for text in texts[:5]], texts[5:10], texts[10:]][:columns]
    ours = embedder_of(encoder, *EXACT, f"train.micro_batch={micro_batch}")
    loss, gradients = loss_and_gradients(ours, zip(*by_column, strict=True))

    theirs = SentenceTransformer(encoder).eval()
    expected = losses.MultipleNegativesRankingLoss(theirs)([theirs.preprocess(column) for column in by_column], None)
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    expected = {name: each.grad for name, each in theirs[0].auto_model.named_parameters() if each.grad is not None}
    torch.testing.assert_close(gradients, expected, atol=2e-5, rtol=1e-3)


def test_recomputation_repeats_the_dropout(encoder, manual, monkeypatch):
    rows = [(text[:25], text) for text in paragraphs(manual, 4)]
    kept = loss_and_gradients(embedder_of(encoder, "train.precision=fp32"), rows)
    monkeypatch.setattr("megabpdec.embeddings.embedder.MAX_GPU_TOKENS", 0)
    torch.testing.assert_close(loss_and_gradients(embedder_of(encoder, "train.precision=fp32"), rows), kept)


def test_a_text_that_matches_the_query_is_never_its_negative(encoder):
    rows = [("name", "a class"), ("name", "an object"), ("the", "a class"), ("the", "an object")]
    assert loss_and_gradients(embedder_of(encoder, *EXACT), rows)[0] == 0


def test_a_query_that_is_another_rows_positive_does_not_compete_with_its_own(encoder, tmp_path):
    rows = [("name", "a class"), ("a class", "name")]
    write_lines(tmp_path / "dev.jsonl", ({"query": query, "positive": positive} for query, positive in rows))
    assert loss_and_gradients(embedder_of(encoder, *EXACT), rows)[0] == 0
    assert evaluate_encoder("embed", encoder, tmp_path).score == 100


def test_numbered_negatives_need_not_be_in_the_first_row(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"query": "q", "pos": "a"}, {"query": "r", "pos": "b", "negative_1": "c"}])
    assert read_examples({"train": tmp_path / "a.jsonl"}, DataSettings())[0]["train"][1].texts == ("r", "b", "c")


def test_it_learns_and_sentence_transformers_loads_the_result(encoder, task_files, manual, tmp_path):
    options = [*EXACT, "optimizer.lr=1e-2", "train.epochs=6", "embedding.query_prompt=find ", "data.seq_len=24"]
    result = finetune_embed(encoder, task_files, tmp_path / "model", options)
    before, after = (
        evaluate_encoder("retrieval", model, task_files).score for model in (encoder, str(tmp_path / "model"))
    )
    assert after > before + 5
    again = evaluate_encoder("embed", str(tmp_path / "model"), task_files)
    assert again.as_json() == pytest.approx(result.scores | {"score": result.score, "examples": 30, "documents": 30})

    theirs = SentenceTransformer(str(tmp_path / "model"))
    assert (theirs.max_seq_length, theirs.prompts["query"], theirs.similarity_fn_name) == (24, "find ", "cosine")
    assert_same_vectors(embedder_of(tmp_path / "model"), theirs, paragraphs(manual, 3))
    assert str(tmp_path) not in "".join(path.read_text() for path in (tmp_path / "model").rglob("*.json"))


def test_a_models_own_modules_are_trained_and_two_ranks_give_the_same_model(encoder, task_files, manual, tmp_path):
    source = saved(tmp_path / "source", encoder, "cls", modules.Dense(24, 8), prompts=PROMPTS, similarity_fn_name="dot")
    options = [*EXACT, "train.steps=3", "train.global_batch=7", "optimizer.lr=1e-3", "optimizer.eps=1e-3"]
    alone = finetune_embed(str(tmp_path / "source"), task_files, tmp_path / "one", options)
    line = ["finetune", "embed", "--model", tmp_path / "source", "--data", task_files, "--output", tmp_path / "two"]
    shared = command(*line, *options, "train.micro_batch=2", "--json", ranks=2).json()
    assert (shared["score"], shared["examples"]) == (pytest.approx(alone.score), 30)
    for file in ("model.safetensors", "2_Dense/model.safetensors"):
        torch.testing.assert_close(load_file(tmp_path / "two" / file), load_file(tmp_path / "one" / file))

    theirs = SentenceTransformer(str(tmp_path / "one"))
    assert not torch.equal(theirs[2].linear.weight, source[2].linear.weight) and theirs.prompts == PROMPTS
    assert_same_vectors(embedder_of(tmp_path / "one"), theirs, paragraphs(manual, 3))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.csv", 'Anchor;Positive;negative_1;negative_2\nq;"a;b";c;d\n;;;\nr;e;;\n'),
        ("train.tsv", "question\tcontext\tnegative\tnegative_2\tscore_2\nq\ta;b\tc\td\t1\nr\te\t\t\t2\n"),
        ("train.jsonl", json.dumps({"query": "q", "pos": ["a;b"], "neg": ["c", "d"]}) + '\n{"query": "r", "pos": "e"}'),
    ],
)
def test_the_usual_layouts_of_pairs_and_triplets(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    examples = read_examples({"train": tmp_path / name}, DataSettings())[0]["train"]
    assert [(each.texts, each.label) for each in examples] == [(("q", "a;b", "c", "d"), 1), (("r", "e"), 1)]


@pytest.mark.parametrize(
    ("rows", "override", "message"),
    [
        (
            [{"sentence1": "a", "sentence2": text, "label": 0} for text in "bc"],
            "",
            "takes every row for a pair that matches",
        ),
        ([{"query": "a", "positive": text} for text in ("b", "c", " ")], "", "line 3: it has no positive"),
        ([{"query": text, "positive": "b"} for text in "ac"], "", "the same text to match"),
        ([{"query": "a", "positive": text} for text in "bc"], "train.global_batch=1", "Raise train.global_batch"),
    ],
)
def test_data_that_would_teach_the_wrong_thing_is_refused(encoder, tmp_path, rows, override, message):
    for split in ("train", "dev"):
        write_lines(tmp_path / f"{split}.jsonl", rows)
    with pytest.raises(UserError, match=message):
        finetune_embed(encoder, tmp_path, tmp_path / "model", override.split())
    assert not (tmp_path / "model").exists()
