"""Vectors and similarities, against sentence-transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from scipy.stats import pearsonr, spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from megabpdec.distributed.context import DistContext
from megabpdec.embeddings.embedder import Embedder, TextEncoder
from megabpdec.embeddings.model import similarities
from megabpdec.errors import UserError
from megabpdec.finetune.models import Backbone
from megabpdec.finetune.settings import load_settings
from megabpdec.scoring.evaluations import evaluate_encoder
from tests.jobs import command
from tests.task_files import paragraphs

PROMPTS = {"query": "the name of: ", "document": "an object ", "other": "a class, "}


def embedder_of(folder, *overrides):
    return Embedder(TextEncoder(Backbone(str(folder), str(folder)), load_settings(overrides, {})), DistContext())


def saved(folder, encoder, pooling="mean", *layers, include_prompt=True, lengths=None, **options):
    first = modules.Transformer(encoder, **{"max_seq_length": 20} | (lengths or {}))
    model = SentenceTransformer(modules=[first, modules.Pooling(24, pooling, include_prompt), *layers], **options)
    model.save(str(folder), create_model_card=False)
    return model.eval()


def assert_same_vectors(ours, theirs, texts):
    for role, encode in (("query", theirs.encode_query), ("document", theirs.encode_document), ("any", theirs.encode)):
        found, expected = ours.embed(ours.tokenize(texts, role)), encode(texts, convert_to_tensor=True)
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)
    found = similarities(ours.model.spec.similarity, found, found.flip(0))
    torch.testing.assert_close(found, theirs.similarity(expected, expected.flip(0)), atol=2e-3, rtol=1e-4)


@pytest.fixture
def texts(manual):
    return [*paragraphs(manual, 3), "The name", "a"]


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_way_of_pooling_with_prompts(encoder, texts, tmp_path, include_prompt):
    options = {"prompts": PROMPTS, "default_prompt_name": "other", "similarity_fn_name": "manhattan"}
    theirs = saved(tmp_path, encoder, modules.Pooling.POOLING_MODES[::-1], include_prompt=include_prompt, **options)
    assert_same_vectors(embedder_of(tmp_path), theirs, texts)


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean"])
def test_the_layers_after_pooling_and_the_lengths_of_each_role(encoder, texts, tmp_path, similarity):
    torch.manual_seed(0)
    dense = [modules.Dense(24, 16, use_residual=True), modules.Dense(16, 16, False, torch.nn.GELU(), use_residual=True)]
    layers = [*dense, modules.Dropout(0.5), modules.LayerNorm(16), modules.Normalize()]
    layers[3].norm.weight.data.normal_()
    lengths = {"query_length": 9, "document_length": 30}
    theirs = saved(tmp_path, encoder, "cls", *layers, lengths=lengths, truncate_dim=11, similarity_fn_name=similarity)
    assert_same_vectors(embedder_of(tmp_path), theirs, texts)


def test_a_plain_encoder_gets_mean_pooling_and_settings_replace_a_models_own(encoder, texts, tmp_path):
    ours = embedder_of(encoder)
    assert_same_vectors(
        ours, saved(tmp_path / "a", encoder, "mean", modules.Normalize(), lengths={"max_seq_length": 32}), texts
    )
    prompts = {role: PROMPTS[role] for role in ("query", "document")}
    given = [
        "embedding.pooling=max",
        "data.seq_len=20",
        *(f"embedding.{role}_prompt={prompts[role]}" for role in prompts),
    ]
    theirs = saved(tmp_path / "b", encoder, "max", modules.Normalize(), prompts=prompts)
    assert_same_vectors(embedder_of(tmp_path / "a", *given), theirs, texts)


def test_a_passage_prompt_serves_for_documents(encoder, tmp_path):
    saved(tmp_path, encoder, prompts={"query": "q: ", "passage": "p: "})
    assert embedder_of(tmp_path).model.spec.prompt("document") == "p: "
    assert embedder_of(tmp_path, "embedding.document_prompt=none").model.spec.prompt("document") == ""


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("modules.json", "pooling.Pooling", "SpladePooling", "doesn't give one dense vector"),
        ("modules.json", "sentence_transformers.base.modules.dense", "evil", "evil.Dense .* isn't supported"),
        ("1_Pooling/config.json", '"mean"', '"median"', "has the pooling median"),
        ("2_Dense/config.json", "activation.Tanh", "activation.warnings", "don't fit"),
        ("2_Dense/config.json", '"out_features": 8', '"out_features": 9', "don't fit their weights"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(encoder, tmp_path, file, old, new, message):
    saved(tmp_path, encoder, "mean", modules.Dense(24, 8))
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        embedder_of(tmp_path)


def test_similarity_is_scipys_correlation_on_one_rank_and_on_two(encoder, task_files):
    rows = [json.loads(line) for line in (task_files / "similarity/dev.jsonl").read_text().splitlines()]
    theirs = SentenceTransformer(encoder)
    first, second = (theirs.encode([row[key] for row in rows]) for key in ("sentence1", "sentence2"))
    both = theirs.similarity_pairwise(first, second), [row["score"] for row in rows]
    alone = evaluate_encoder("similarity", encoder, task_files).as_json()
    assert alone["pearson"] == pytest.approx(100 * pearsonr(*both).statistic, abs=0.01) and alone["examples"] == 60
    assert alone["score"] == alone["spearman"] == pytest.approx(100 * spearmanr(*both).statistic, abs=0.01)
    shared = command("evaluate", "similarity", "--model", encoder, "--data", task_files, "--json", ranks=2).json()
    assert shared == pytest.approx(alone, abs=0.01)


def test_a_run_is_scored_as_its_export_is(trainings, task_files, tmp_path):
    run = trainings.once()
    command("export", run.folder, "--output", tmp_path / "model").check()
    of_run, of_export = (
        evaluate_encoder("similarity", str(each), task_files) for each in (run.folder, tmp_path / "model")
    )
    assert of_run.scores == of_export.scores


def test_scores_that_are_all_alike_are_refused(encoder, tmp_path):
    (tmp_path / "dev.csv").write_text("sentence1,sentence2,score\nthe,a,1\nname,class,1\n")
    with pytest.raises(UserError, match="have one score"):
        evaluate_encoder("similarity", encoder, tmp_path)


def test_an_old_folder_that_lowercases(encoder, texts, tmp_path):
    """As version 1 of the library saved them."""
    shutil.copytree(encoder, tmp_path / "0_Transformer")
    tokenizer = Path(tmp_path, "0_Transformer/tokenizer.json")
    tokenizer.write_text(tokenizer.read_text().replace('"lowercase":true', '"lowercase":false'))
    config = tokenizer.with_name("tokenizer_config.json")
    config.write_text(config.read_text().replace('"do_lower_case": true', '"do_lower_case": false'))
    tokenizer.with_name("sentence_bert_config.json").write_text('{"max_seq_length": 12, "do_lower_case": true}')
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"word_embedding_dimension": 24, "pooling_mode_cls_token": true}')
    kinds = enumerate(("Transformer", "Pooling"))
    listed = [
        {"name": str(i), "path": f"{i}_{kind}", "type": f"sentence_transformers.models.{kind}"} for i, kind in kinds
    ]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    assert_same_vectors(embedder_of(tmp_path), SentenceTransformer(str(tmp_path)), [text.upper() for text in texts])
