"""What a fine-tuned model's folder holds, who may write it, and what Hugging Face tools make of it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from megabpdec.errors import UserError
from megabpdec.finetune import job
from megabpdec.finetune.job import evaluate, finetune, finetune_glue
from megabpdec.finetune.trainer import FinetuneTrainer
from megabpdec.study.scoring import score_run
from megabpdec.study.study_dir import PLAN_FORMAT, read_plan
from tests.transformers4 import run_in_transformers4

BRIEF = ["train.steps=1", "data.train_rows=8", "train.precision=fp32"]
STORED = Path(__file__).parents[1] / "stored/version-1"


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("file", "key"), [("tokenizer_config.json", "model_max_length"), ("sentence_bert_config.json", "max_seq_length")]
)
def test_the_default_length_is_the_sources_and_hf_tools_cut_there(small_model, toy_data, tmp_path, file, key):
    source, data = small_model(), toy_data("classify")
    edit_json(Path(source, file), **{key: 10})
    for length, overrides in ((10, []), (20, ["data.seq_len=2e1"]), (8, ["data.seq_len=8"])):
        output = tmp_path / str(length)
        finetune("classify", source, data, output, BRIEF + overrides)
        tokenizer = transformers.AutoTokenizer.from_pretrained(output)
        assert len(tokenizer("the " * 30, truncation=True).input_ids) == max(10, length)
        assert read_json(output / "finetune.json")["seq_len"] == length


def test_the_folder_keeps_the_licence_and_holds_no_path_or_prediction(small_model, toy_data, tmp_path):
    source, data, output = small_model(), toy_data("ner"), tmp_path / "model"
    edit_json(Path(source, "config.json"), _name_or_path=source, trained_on={"files": [str(data)]})
    Path(source, "README.md").write_text(f"---\nlicense: cc-by-4.0\nbase_model: some/bert\n---\nTrained on {data}.")
    finetune("ner", source, data, output, BRIEF)
    assert "base_model:\n- some/bert\nlicense: cc-by-4.0\n" in (output / "README.md").read_text()
    model_files = {"config.json", "finetune.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert {path.name for path in output.iterdir()} == model_files | {"vocab.txt", "README.md"}
    assert [path.name for path in output.iterdir() if tmp_path.parent.name.encode() in path.read_bytes()] == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "model.predictions"]
    assert sorted(path.name for path in (tmp_path / "model.predictions").iterdir()) == ["dev.conll", "test.conll"]


def before_training(monkeypatch, action):
    """Runs `action` once, when a job is about to take its first step."""

    def train(*arguments):
        monkeypatch.undo()
        action()
        return FinetuneTrainer.train(*arguments)

    monkeypatch.setattr(FinetuneTrainer, "train", train)


def test_a_second_job_on_one_output_is_refused_before_it_trains(backbone, toy_data, excerpts, tmp_path, monkeypatch):
    data, output = toy_data("classify"), tmp_path / "model"
    (tmp_path / "link").symlink_to(output)

    def others():
        with monkeypatch.context() as patch:
            patch.delattr(job, "Trials")
            for start in (
                lambda: finetune("classify", backbone, data, tmp_path / "link", BRIEF),
                lambda: finetune_glue(backbone, excerpts / "glue", output, BRIEF),
                lambda: evaluate("classify", backbone, data, tmp_path / "model.predictions"),
            ):
                with pytest.raises(UserError, match="Another job is writing"):
                    start()

    before_training(monkeypatch, others)
    result = finetune("classify", backbone, data, output, BRIEF)
    assert evaluate("classify", str(output), data, None)["score"] == result.score


def test_neither_the_users_files_nor_the_model_are_lost(backbone, toy_data, tmp_path, monkeypatch):
    data, output = toy_data("classify"), tmp_path / "model"
    notes, killed = tmp_path / "taken.predictions/notes", tmp_path / ".model.0123abcd.partial"
    notes.parent.mkdir()
    notes.write_text("mine")
    with pytest.raises(UserError, match=r"taken\.predictions already exists"):
        finetune("classify", backbone, data, tmp_path / "taken", BRIEF)

    killed.mkdir()
    before_training(monkeypatch, lambda: notes.parent.rename(output))
    with pytest.raises(UserError, match="the job's result is in") as refusal:
        finetune("classify", backbone, data, output, BRIEF)
    assert (output / "notes").read_text() == "mine" and not killed.exists()
    assert Path(str(refusal.value).split()[-1].rstrip("."), "model.safetensors").is_file()


def test_a_version_1_folder_is_tuned_further_at_its_length_and_without_its_paths(tmp_path):
    old = shutil.copytree(STORED / "tuned", tmp_path / "old")
    edit_json(old / "finetune.json", settings=read_json(old / "finetune.json")["settings"] | {"data.seq_len": 12})
    finetune("classify", str(old), STORED / "classify", tmp_path / "new", BRIEF)
    record = (tmp_path / "new/finetune.json").read_text()
    assert json.loads(record)["seq_len"] == 12 and "/" not in record


def test_a_study_never_mixes_scores_of_old_and_new_defaults(tmp_path):
    study = shutil.copytree(STORED / "study", tmp_path / "study")
    tasks = {name: {"data": str(STORED / "classify"), "overrides": BRIEF} for name in ("classify", "regress")}
    record = read_plan(study).model_dump(mode="json") | {"seeds": [1, 2], "tasks": tasks}
    PLAN_FORMAT.write(study / "study.json", record)
    old, new = read_plan(study).runs(study)
    shutil.copytree(old.folder, new.folder)
    new.score_file("classify").unlink()
    edit_json(new.encoder_dir / "tokenizer_config.json", model_max_length=8)
    score_run(study, new.name)
    assert "data.seq_len=32" in new.scores("classify")["settings"]

    PLAN_FORMAT.write(study / "study.json", record | {"recipes": {"regress": "0"}})
    shutil.copy(old.score_file("classify"), old.folder / "scores/regress-0.json")
    with pytest.raises(UserError, match="trained regress in another way"):
        score_run(study, new.name)

    PLAN_FORMAT.write(study / "study.json", record)
    new.score_file("classify").unlink()
    edit_json(old.encoder_dir / "config.json", model_type="xlm-roberta")  # fine-tuning used to reset one of its layers
    with pytest.raises(UserError, match="trained classify in another way"):
        score_run(study, new.name)
    edit_json(old.score_file("classify"), defaults=4)
    score_run(study, new.name)


@pytest.mark.parametrize(("offset", "unit"), [(0, 33), (250_000, 90_000)], ids=["0 to 100", "prices"])
def test_regression_learns_at_any_scale_and_the_saved_model_predicts_in_it(backbone, toy_data, tmp_path, offset, unit):
    data, output = toy_data("regress"), tmp_path / "model"
    for path in (data / "train.jsonl", data / "dev.jsonl"):
        records = [json.loads(line) for line in path.read_text().splitlines()]
        records = [record | {"label": offset + unit * record["label"]} for record in records]
        path.write_text("\n".join(map(json.dumps, records)))
    options = ["model.dropout=0", "train.precision=fp32", "train.global_batch=16"]
    finetune("regress", backbone, data, output, [*options, "optimizer.lr=1e-2", "train.steps=50"])
    finetune("regress", str(output), data, tmp_path / "again", [*options, "optimizer.lr=1e-5", "train.steps=1"])
    for folder in (output, tmp_path / "again"):
        piped = transformers.pipeline("text-classification", str(folder))([each["text"] for each in records])
        found = np.array([each["score"] for each in piped])
        assert np.abs(found - [record["label"] for record in records]).mean() < 0.4 * unit
        written = np.loadtxt(f"{folder}.predictions/dev.tsv", skiprows=1)[:, 1]
        assert written == pytest.approx(found, abs=1e-3 * unit)


HF_OUTPUTS = """
import json, sys, torch, transformers

def outputs(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    texts = ["The Class of Café 東京", "is"], ["an object  in a name, " * 9, "for"]
    inputs = tokenizer(*texts, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        logits = model.from_pretrained(folder)(**inputs)[0]
    return {name: values.tolist() for name, values in inputs.items()}, logits.flatten().tolist()
"""


@pytest.mark.slow  # a cold import of transformers 4
def test_transformers_4_and_5_give_the_same_results(backbone, tokenizers_by_kind, toy_data, tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32, "max_position_embeddings": 40}
    rotary = {"global_rope_theta": 30.0, "local_rope_theta": 5.0, "global_attn_every_n_layers": 2, "local_attention": 8}
    sources = {"squad2": backbone}
    for task, kind, config in (
        ("classify", "bpe", transformers.ModernBertConfig(num_hidden_layers=3, **rotary, **sizes)),
        ("ner", "sentencepiece", transformers.RobertaConfig(num_hidden_layers=1, type_vocab_size=1, **sizes)),
    ):
        tokenizer, sources[task] = tokenizers_by_kind(kind), str(tmp_path / kind)
        ids = {f"{role}_token_id": tokenizer.id_of("pad_token") for role in ("pad", "bos", "eos", "cls", "sep")}
        config.update({"vocab_size": tokenizer.vocab_size, "initializer_range": 0.3, **ids})
        transformers.AutoModel.from_config(config).save_pretrained(sources[task])
        tokenizer.save(tmp_path / kind)
    folders = [tmp_path / task for task in sources]
    for task, source in sources.items():
        finetune(task, source, toy_data(task), tmp_path / task, [*BRIEF, "data.dev_rows=2"])

    in_5 = {}
    exec(HF_OUTPUTS, in_5)
    in_4 = run_in_transformers4(f"{HF_OUTPUTS}\nprint(json.dumps(list(map(outputs, sys.argv[1:]))))", *folders)
    for folder, (inputs, logits) in zip(folders, json.loads(in_4), strict=True):
        expected_inputs, expected_logits = in_5["outputs"](folder)
        assert inputs == expected_inputs
        torch.testing.assert_close(logits, expected_logits, rtol=0, atol=1e-4)
