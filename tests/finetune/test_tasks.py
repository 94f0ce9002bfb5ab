"""Every task on excerpts of its real files, from one of our runs and from released models."""

import fcntl
import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from megabpdec.checkpoint.format import CHECKSUMS_FILE
from megabpdec.convert.export import export
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.finetune.job import evaluate, evaluate_glue, finetune, finetune_glue
from megabpdec.finetune.models import open_base_model
from tests.jobs import command

BRIEF = ["data.train_rows=8", "data.dev_rows=8", "train.steps=2", "train.global_batch=4", "train.precision=fp32"]
GLUE_METRICS = {
    "cola": ["matthews"],
    "sst2": ["accuracy"],
    "mrpc": ["f1", "accuracy"],
    "stsb": ["pearson", "spearman"],
    "qqp": ["f1", "accuracy"],
    "mnli": ["accuracy", "accuracy_mismatched"],
    "qnli": ["accuracy"],
    "rte": ["accuracy"],
    "wnli": ["accuracy"],
}


@pytest.fixture(scope="module")
def tiny_run(manual, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    brief = ["train.steps=2", "train.global_batch=4", "train.precision=fp32", "model.layers=1"]
    command("train", "tiny", f"data.train={manual}/all", f"run.dir={folder}", *brief).check()
    return str(folder)


def test_all_of_glue_runs_from_a_tiny_run_and_is_not_trained_twice(tiny_run, excerpts, tmp_path):
    data = excerpts / "glue"
    results = finetune_glue(tiny_run, data, tmp_path, BRIEF)
    assert {task: list(result.scores) for task, result in results.items()} == GLUE_METRICS
    again = evaluate_glue(str(tmp_path), data, None, ["data.dev_rows=8"])
    assert {task: again[task]["score"] for task in again} == pytest.approx(
        {task: results[task].score for task in results}, abs=0.01
    )
    assert json.loads((tmp_path / "sst2/config.json").read_text())["label2id"] == {"negative": 0, "positive": 1}

    outcome = command("finetune", "glue", "--model", tiny_run, "--data", data, "--output", tmp_path, *BRIEF).check()
    table = [line.split()[:2] for line in outcome.stdout.splitlines()]
    scores = {task: result.score for task, result in results.items()}
    assert table == [
        [task, f"{score:.2f}"] for task, score in (scores | {"average": math.fsum(scores.values()) / 9}).items()
    ]
    assert outcome.stderr.count("is finished already") == 9
    assert finetune_glue(tiny_run, data, tmp_path, [*BRIEF, "data.skip_bad=true"]) == results
    with pytest.raises(UserError, match=r"cola was trained with train\.steps=2"):
        finetune_glue(tiny_run, data, tmp_path, [*BRIEF, "train.steps=3"])

    for path in tmp_path.glob("*/finetune.json"):  # as the release before wrote them, which kept the last epoch
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2, "defaults": 4}))
    for folder in (tmp_path / "wnli", tmp_path.with_name(f"{tmp_path.name}.predictions") / "wnli"):
        shutil.rmtree(folder)
    finetune_glue(tiny_run, data, tmp_path, BRIEF)
    assert json.loads((tmp_path / "wnli/finetune.json").read_text())["settings"]["train.keep_epoch"] == "last"

    record = json.loads((tmp_path / "cola/finetune.json").read_text())
    assert record["step"] == 2 and "/" not in json.dumps(record)
    assert Path(f"{tmp_path}.predictions/mnli/dev_mismatched.tsv").is_file()
    (tmp_path / "cola/finetune.json").write_text(json.dumps(record | {"step": 1}))  # as if the run had moved on
    with pytest.raises(UserError, match="cola was trained with step=1"):
        finetune_glue(tiny_run, data, tmp_path, BRIEF)

    version_1 = {key: value for key, value in record.items() if "checksum" not in key} | {"version": 1}
    del version_1["defaults"]
    version_1 |= {"model": tiny_run, "data": str(data.resolve()), "checkpoint": f"{tiny_run}/checkpoints/step-00000002"}
    (tmp_path / "cola/finetune.json").write_text(json.dumps(version_1))
    assert finetune_glue(tiny_run, data, tmp_path, BRIEF) == results

    config = (tmp_path / "cola/config.json").read_text()
    (tmp_path / "cola/config.json").write_text('{"model_type": "camembert"}')
    with pytest.raises(UserError, match="cola is from an earlier release, which reset"):
        finetune_glue(tiny_run, data, tmp_path, BRIEF)
    (tmp_path / "cola/finetune.json").write_text(json.dumps(record))
    assert finetune_glue(tiny_run, data, tmp_path, BRIEF) == results
    (tmp_path / "cola/config.json").write_text(config)

    (tmp_path / "sst2/model.safetensors").unlink()
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        evaluate_glue(str(tmp_path), data, tmp_path / "scored/predictions", ["data.dev_rows=8"])
    assert list((tmp_path / "scored").iterdir()) == []


@pytest.mark.parametrize(
    ("task", "folder", "metric"),
    [("squad", "squad", "exact_match"), ("squad2", "squad", "best_f1"), ("ner", "ner", "recall")],
)
def test_squad_and_ner_run_from_a_tiny_run(tiny_run, excerpts, tmp_path, task, folder, metric):
    result = finetune(task, tiny_run, excerpts / folder, tmp_path, BRIEF)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).model_max_length == 64  # tiny's data.seq_len
    assert {"f1", metric} <= result.scores.keys()
    again = evaluate(task, str(tmp_path), excerpts / folder, None, ["data.dev_rows=8"])
    assert again == pytest.approx(result.scores | {"score": result.scores["f1"], **result.counts}, abs=1e-3)
    assert result.counts["examples"] == 8


@pytest.mark.parametrize("task", ["classify", "multilabel", "regress"])
def test_a_users_table_runs_from_a_tiny_run(tiny_run, toy_data, tmp_path, task):
    finetune(task, tiny_run, toy_data(task), tmp_path, BRIEF)
    assert type(transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)).__name__.startswith("Modern")
    assert len(Path(f"{tmp_path}.predictions/test.tsv").read_text().splitlines()) == 1 + 5


def test_a_run_may_prune_its_checkpoint_while_it_is_fine_tuned(tiny_run):
    with open_base_model(tiny_run, DistContext()) as base, (base.checkpoint / CHECKSUMS_FILE).open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # as pruning does
        assert Path(base.hf_path, "model.safetensors").is_file()


def test_a_run_has_no_head_to_evaluate(tiny_run, toy_data):
    with pytest.raises(UserError, match="not a fine-tuned model"):
        evaluate("classify", tiny_run, toy_data("classify"), None)


@pytest.mark.slow
@pytest.mark.parametrize("task", [*GLUE_METRICS, "squad", "squad2", "ner"])
def test_a_task_runs_on_its_whole_files(tiny_run, shared_data, task):
    folder = "glue" if task in GLUE_METRICS else task.removesuffix("2")
    assert math.isfinite(finetune(task, tiny_run, shared_data / folder, None, BRIEF).score)


@pytest.mark.slow
def test_distilbert_gets_794_of_sst2s_872_right(shared_data):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    outcome = command("evaluate", "sst2", "--model", model, "--data", shared_data / "glue/SST-2", "--json", timeout=900)
    assert outcome.json() == pytest.approx({"accuracy": 100 * 794 / 872, "score": 100 * 794 / 872, "examples": 872})


@pytest.mark.slow
def test_distilbert_is_near_its_published_f1_on_a_slice_of_squad(shared_data):
    """The standard error over 200 questions is about 2."""
    model = "distilbert/distilbert-base-cased-distilled-squad"
    scores = evaluate("squad", model, shared_data / "squad", None, ["data.dev_rows=200"])
    print(scores)
    assert scores["f1"] == pytest.approx(87, abs=4)


@pytest.mark.slow
def test_minilm_is_fine_tuned_at_its_max_seq_length_and_under_its_licence(toy_data, tmp_path):
    finetune("classify", "sentence-transformers/all-MiniLM-L6-v2", toy_data("classify"), tmp_path, BRIEF)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).model_max_length == 256
    assert "- sentence-transformers/all-MiniLM-L6-v2\nlicense: apache-2.0" in (tmp_path / "README.md").read_text()


@pytest.mark.slow
def test_a_released_tagger_finds_plain_entities_in_every_window(tmp_path):
    words = re.findall(r"\w+|\.", "Angela Merkel flew from Berlin to meet Siemens staff in Kuala Lumpur.")
    tags = ["B-PER", "I-PER", "O", "O", "B-LOC", "O", "O", "B-ORG", "O", "O", "B-LOC", "I-LOC", "O"]
    (tmp_path / "dev.jsonl").write_text(json.dumps({"tokens": words * 6, "tags": tags * 6}))
    assert evaluate("ner", "dslim/bert-base-NER", tmp_path, None, ["data.seq_len=40"])["f1"] == 100


@pytest.mark.slow
@pytest.mark.parametrize("family", ["modern", "bert"])
def test_an_export_trains_in_sentence_transformers(trainings, tmp_path, family):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    export(trainings.once(f"model.family={family}").folder, tmp_path / "export")
    torch.manual_seed(0)
    model = SentenceTransformer(str(tmp_path / "export"), device="cpu")
    queries = ["a class", "the loop", "an error", "some text"]
    answers = ["objects have methods", "while and for", "raise an exception", "strings are sequences"]
    loss_of, optimizer = MultipleNegativesRankingLoss(model), torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(loss_of([model.preprocess(queries), model.preprocess(answers)], None))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2

    model.save(str(tmp_path / "trained"))
    loaded = SentenceTransformer(str(tmp_path / "trained"), device="cpu")
    assert loaded.similarity(loaded.encode(queries), loaded.encode(answers)).argmax(dim=1).tolist() == [0, 1, 2, 3]
