"""What a source's folder says about its use, after `import` and after a run that continues it."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import yaml
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer

from megabpdec.checkpoint.format import Provenance
from megabpdec.convert.export import export, import_model
from megabpdec.convert.pretrained import read_card, run_provenance
from megabpdec.convert.sources import open_model
from megabpdec.data.hf_folder import open_hf_folder
from megabpdec.errors import UserError
from tests.convert.helpers import hf_model, write_run
from tests.jobs import command

CONTINUING = "model.layers=3 model.hidden=24 model.heads=2 model.mlp=40 model.max_positions=64 optimizer.lr=0 "
CONTINUING += "train.steps=2 train.validate_every=0"
LICENSE_NAME = "odd`\n---\n<script>"
TEXTS = ["the value of a name", "a long text " * 40]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def modules(*kinds):
    paths = ["", *(f"{index}_{kind.rpartition('.')[2]}" for index, kind in enumerate(kinds, 1))]
    types = [kind if "." in kind else f"sentence_transformers.models.{kind}" for kind in ("Transformer", *kinds)]
    return [{"idx": i, "name": str(i), "path": paths[i], "type": kind} for i, kind in enumerate(types)]


def front_matter(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("\n---\n")[0])


@pytest.fixture(scope="module")
def source(manual, tmp_path_factory):
    """An embedding model, with the paths that a training script leaves."""
    folder = tmp_path_factory.mktemp("models") / "embedder"
    hf_model("bert", AutoModel, max_position_embeddings=64, classifier_dropout=0.3).save_pretrained(folder)
    AutoTokenizer.from_pretrained(manual / "tokenizer", bos_token="[CLS]", model_max_length=64).save_pretrained(folder)
    lineage = {"base_model": ["acme/base", f"{folder}/older"], "license": "other", "license_name": LICENSE_NAME}
    files = {
        "README.md": f"---\n{yaml.safe_dump(lineage)}language: no\n---\nSay `query: `. From [it]({folder}/older).",
        "LICENSE": "Keep this text.",
        "own.py": "raise SystemExit",
        "modules.json": modules("Pooling", "Dense", "Normalize"),
        "sentence_bert_config.json": {"max_seq_length": 36, "model_args": {"trust_remote_code": True}},
        "config_sentence_transformers.json": {"prompts": {"query": "/a/b "}, "default_prompt_name": "query"},
        "1_Pooling/config.json": {"word_embedding_dimension": 24, "pooling_mode_cls_token": True},
        "2_Dense/config.json": {"in_features": 24, "out_features": 5, "activation_function": "torch.nn.Tanh"},
    }
    write(folder, files)
    save_file(
        {"linear.weight": torch.randn(5, 24), "linear.bias": torch.randn(5)}, folder / "2_Dense/model.safetensors"
    )
    return folder


@pytest.fixture(scope="module")
def written(source, trainings, tmp_path_factory):
    """`imported`, and `continued`: after a resumed run and a later phase, which change no weight."""
    folder = tmp_path_factory.mktemp("written")
    import_model(str(source), folder / "imported")
    first = f"{CONTINUING} model.init_from={folder}/imported"
    trainings.run(f"{first} run.stop_step=1", folder=folder / "first").outcome.check()
    trainings.run(first, folder=folder / "first").outcome.check()
    write_run(folder / "second", trainings.settings, f"{CONTINUING} model.init_from={folder}/first")
    export(folder / "second", folder / "continued")
    return folder


@pytest.mark.parametrize("name", ["imported", "continued"])
def test_sentence_embeddings_are_the_sources(source, written, name):
    from sentence_transformers import SentenceTransformer

    before, after = (SentenceTransformer(str(folder), device="cpu") for folder in (source, written / name))
    expected = before.encode(TEXTS)
    assert expected.shape == (2, 5) and after.encode(TEXTS) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", ["imported", "continued"])
def test_the_length_the_licence_and_the_base_model_stay(written, name):
    folder = written / name
    tokenizer, stated = AutoTokenizer.from_pretrained(folder), front_matter(folder)
    assert (tokenizer.model_max_length, tokenizer.bos_token) == (36, "[CLS]")
    assert json.loads((folder / "config.json").read_text())["classifier_dropout"] == 0.3
    assert (stated["base_model"], stated["license"], stated["license_name"]) == (["acme/base"], "other", LICENSE_NAME)
    assert (folder / "LICENSE").read_text() == "Keep this text."


def test_a_wider_model_leaves_out_the_modules_and_a_deeper_one_keeps_them(source, trainings, tmp_path, caplog):
    for size, has_modules in (("layers=4", True), ("hidden=48", False)):
        write_run(
            tmp_path / size, trainings.settings, f"{CONTINUING} model.init_from={source} model.grow=true model.{size}"
        )
        export(tmp_path / size, tmp_path / size / "out")
        assert (tmp_path / size / "out/2_Dense/model.safetensors").exists() == has_modules
        assert ("are left out" in caplog.text) != has_modules
        assert "grew from a smaller model" in (tmp_path / size / "out/README.md").read_text()


def test_a_card_says_only_what_is_true_of_its_weights(written):
    imported, continued = ((written / name / "README.md").read_text() for name in ("imported", "continued"))
    assert "Say `query: `" in imported and front_matter(written / "imported")["language"] == "no"
    assert "query" not in continued and "language" not in front_matter(written / "continued")
    assert "`imported`, which derives from `acme/base`. Its licence is `` odd` --- <script> ``." in continued
    assert "(Pooling, Dense, Normalize)" in continued and "limit is 36 tokens" in continued


@pytest.mark.parametrize("name", ["imported", "continued"])
def test_no_path_and_no_code_is_passed_on(written, tmp_path_factory, name):
    files = {path.name: path.read_bytes() for path in (written / name).rglob("*") if path.is_file()}
    private = (str(tmp_path_factory.getbasetemp()).encode(), b"trust_remote_code")
    assert "own.py" not in files and not [file for file in files for text in private if text in files[file]]


def test_a_run_that_recorded_only_a_name_on_the_hub_names_it():
    for name, expected in {"acme/base": ["acme/base"], "/models/base": []}.items():
        assert run_provenance(Provenance(), name, seq_len=33).base_models == expected


def test_a_dense_module_outlasts_training_a_pair_head(source, trainings, tmp_path):
    run = trainings.run(f"{CONTINUING} model.init_from={source} objective.pair=sop data.format=segment-pair")
    run.outcome.check()
    export(run.folder, tmp_path)
    name = "modules.2_Dense.linear.weight"
    assert torch.equal(open_model(str(tmp_path)).passthrough[name], open_model(str(source)).passthrough[name])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules.json": modules("own.Pooling")}, "own.Pooling .* without modules.json"),
        ({"modules.json": modules("Router")}, "Router"),
        ({"modules.json": [modules("Pooling")[1] | {"path": "../embedder/1_Pooling"}]}, "folder `../embedder"),
        ({"modules.json": modules("Dropout")}, "lacks 1_Dropout/config.json"),
        ({"modules.json": "[1]"}, "isn't a list of modules"),
        ({"2_Dense/config.json": {"activation_function": "own.Activation"}}, "own.Activation"),
    ],
)
def test_a_module_that_cannot_be_passed_on_is_refused(source, tmp_path, files, message):
    copy = shutil.copytree(source, tmp_path / "embedder")
    write(copy, files)
    with pytest.raises(UserError, match=message):
        open_model(str(copy))


@pytest.mark.slow
def test_minilm_keeps_its_embeddings_and_is_named(manual, tmp_path):
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A Café in 東京.", "many different words " * 200]
    import_model(name, tmp_path / "imported")
    command("preprocess", manual / "text.jsonl", "--tokenizer", name, "--output", tmp_path / "text").check()
    settings = [f"data.train={tmp_path}/text", f"model.init_from={name}", f"run.dir={tmp_path}/run"]
    settings += ["train.steps=1", "train.global_batch=2", "train.validate_rows=2", "optimizer.lr=0"]
    command("train", "tiny", *settings, timeout=600).check()
    export(tmp_path / "run", tmp_path / "continued")
    expected = SentenceTransformer(name, device="cpu").encode(texts)
    for folder in (tmp_path / "imported", tmp_path / "continued"):
        model, stated = SentenceTransformer(str(folder), device="cpu"), front_matter(folder)
        assert model.max_seq_length == 256 and model.encode(texts) == pytest.approx(expected, abs=1e-6)
        assert (stated["base_model"], stated["license"]) == ([name], "apache-2.0")


def test_a_quoted_card_loses_a_path_with_spaces_whole(tmp_path):
    (tmp_path / "README.md").write_text("Read /home/ann/My Projects/acme/data.csv and then x/y.")
    assert read_card(tmp_path).body == "Read PATH and then x/y."


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_card_is_read_as_windows_and_the_hub_save_it(tmp_path, encoding):
    results = "model-index: [{results: [{metrics: [{args: {a: [[[1]]]}}]}]}]"
    text = f"--- \nlicense: mit\ntags: [a]\ntags: [a]\n{results}\n---\nCaf\u00e9"
    (tmp_path / "README.md").write_text(text, encoding, newline="\r\n")
    assert read_card(tmp_path) == ({"license": "mit", "tags": ["a"]}, "Caf\u00e9")


def test_offline_a_partial_cache_is_used_and_said_to_be_partial(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for name in ("some/model", "models--some--model"):
        with pytest.raises(UserError, match="can't be downloaded from the Hub"):
            open_hf_folder(name)
    commit, cached = "0" * 40, tmp_path / "models--some--model"
    for name, text in {"refs/main": commit, f"snapshots/{commit}/config.json": "{}"}.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    assert open_hf_folder("some/model").path == cached / "snapshots" / commit
    assert "run this once online" in caplog.text
