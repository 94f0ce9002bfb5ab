import time

import pytest

from megabpdec.config import load_config, preset_names
from megabpdec.errors import UserError
from megabpdec.model.init import shapes
from tests.models import architecture_for

CLEAN = "# résumé\nextends: tiny\noptimizer:\n  lr: 1e-4\nrun:\n  dir: café\ndata:\n  split: 949,50,1\n"


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        (tmp_path / "mine.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(str(tmp_path / "mine.yaml"), overrides)

    return load


def test_overrides_beat_the_file_and_the_file_beats_its_preset(load):
    config = load(CLEAN, "model.layers=3", "optimizer.betas=[0.8, 0.9]", "train.recompute=true")
    assert (config.model.family, config.model.layers, config.optimizer.lr) == ("modern", 3, 1e-4)
    assert (config.data.split, config.optimizer.betas, config.train.recompute) == ([949, 50, 1], (0.8, 0.9), True)
    assert load(CLEAN, "data.split=null").data.split is None
    assert load("").run.dir == "runs/mine"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "---\n\n" + CLEAN.replace("\n", "  \n\n") + "model:\n",
        CLEAN.replace("optimizer:\n  lr: 1e-4", "optimizer.lr: 0.0001"),
        CLEAN.replace("949,50,1", "[949, 50, 1]"),
    ],
)
def test_files_as_people_save_them(load, content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize("name", ["no", "010", "2026-01-02", "1e5", "a: b", "a#b", "${HOME}", "!!python/none x"])
def test_text_stays_text(name):
    assert load_config("tiny", [f"run.dir={name}"]).run.dir == name


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "not UTF-8"),
        ("Optimizer:\n  LR: 1", "Did you mean optimizer.lr"),
        ("train:\n  lr: 1", "Did you mean optimizer.lr"),
        ("model:\n  layer: 1", "Unknown setting model.layer in .*mine.yaml. Did you mean model.layers"),
        ("model: 3", "Unknown setting model.*a section"),
        ("? [[a]]\n: 1", "not valid YAML"),
        ("%YAML 1.3\n---\na: 1", "not valid YAML: version"),
        ("train:\n  steps: 1\n  steps: 2", "line 3.*duplicate key .steps"),
        ("train:\n  steps: 1\ntrain.steps: 2", "gives train.steps twice"),
        ("train:\n\tsteps: 1", "line 2"),
        ("My experiment\ntrain:\n  steps: 1", "line 2"),
        ("- a", "should hold sections"),
        ("extends: mine.yaml", "extend each other"),
        ("extends: tny", "neither a file nor a preset. Did you mean tiny"),
        ("data: " + "[" * 100_000, "nested more than"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "aliases"),
        ("data: &itself {train: *itself}", "line 1.*aliases"),
        ("#" * 2_000_000, "larger than"),
        ("train:\n  steps: true", "train.steps can't be 'true'"),
        ("optimizer:\n  lr: 0,001", "optimizer.lr can't be '0,001'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_files_name_the_cause(load, content, message):
    with pytest.raises(UserError, match=message):
        load(content)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps", "not an override"),
        ("model.init_from=", "has no value"),
        ("train.steps=0", "train.steps can't be '0'.*greater than or equal to 1"),
        ("train.steps=1.5", "train.steps"),
        ("optimizer.lr=nan", "finite"),
        ("optimizer.warmup=1.5", "whole steps, or a share"),
        ("objective.hide=all", "'targets', 'mask' or 'none'"),
        ("objective.mask_share=0.95", "more than 1"),
        ("decoder.unmask=[1]", "decoder.layers is 2"),
        ("decoder.unmask=[0, 2]", "decoder.unmask"),
        ("model.dropout=1", "less than 1"),
        ("parallel.zero=0", "parallel.zero"),
        ("data.skip=9-3", "run forwards"),
    ],
)
def test_impossible_values(override, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", [override])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("train.steps", "1e5", 100_000),
        ("train.global_batch", "2.5e2", 250),
        ("optimizer.warmup", "1e3", 1000),
        ("checkpoint.every", "1E4", 10_000),
        ("checkpoint.every", "null", 0),
        ("checkpoint.milestones", "1e3,2e3", [1000, 2000]),
        ("checkpoint.milestones", "null", []),
        ("checkpoint.keep", "null", None),
        ("data.skip", "null", []),
        ("run.track", "null", []),
    ],
)
def test_numbers_and_null_mean_what_they_seem_to(load, key, text, value):
    assert load_config("tiny", [f"{key}={text}"]).flat()[key] == load(f"{key}: {text}").flat()[key] == value


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("trian.steps", "train.steps"),
        ("train_steps", "train.steps"),
        ("data.seqlen", "data.seq_len"),
        ("decoder.layer", "decoder.layers"),
        ("model.seed", "run.seed"),
        ("train.learning_rate", "optimizer.lr"),
        ("batch_size", "train.global_batch"),
        ("tensor-model-parallel-size", "parallel.tensor"),
        ("optimizer.nesterov", None),
        ("model.sliding_window", "model.window"),
        ("model.local_attention", "model.window"),
        ("num_key_value_heads", "model.kv_heads"),
        ("model.global_rope_theta", "model.rope_theta"),
        ("model.hidden_act", "model.activation"),
        ("model.tie_word_embeddings", "model.tie_embeddings"),
        ("remove_unused_columns", None),
    ],
)
def test_only_near_misses_are_offered(typed, meant):
    with pytest.raises(UserError) as refusal:
        load_config("tiny", [f"{typed}=1"])
    hint = f"Did you mean {meant}?" if meant else "The settings are listed in docs/config.md."
    assert str(refusal.value) == f"Unknown setting {typed}. {hint}"


def nested_aliases():
    """Twelve lists, of which the last expands to 9 ** 12 items."""
    lists = ["&a0 [x,x,x,x,x,x,x,x,x]", *(f"&a{n + 1} [{','.join([f'*a{n}'] * 9)}]" for n in range(11))]
    return f"[{', '.join(lists)}]"


@pytest.mark.parametrize("place", ["config", "override", "study", "arms", "card"])
def test_nested_aliases_get_one_message_within_a_second(load, tmp_path, caplog, place):
    from megabpdec.convert.pretrained import read_card
    from megabpdec.study.spec import load_study

    (tmp_path / "study.yaml").write_text(f"arms: {'arms.yaml' if place == 'arms' else nested_aliases()}")
    (tmp_path / "arms.yaml").write_text(f"mine: {nested_aliases()}")
    (tmp_path / "README.md").write_text(f"---\nlicense: mit\ntags: {nested_aliases()}\n---\nThe text.")
    readers = {
        "config": lambda: load(f"objective:\n  kind: {nested_aliases()}"),
        "override": lambda: load("", f"objective.kind={nested_aliases()}"),
        **dict.fromkeys(("study", "arms"), lambda: load_study(str(tmp_path / "study.yaml"), [])),
    }
    start = time.process_time()
    if place == "card":
        assert read_card(tmp_path) == ({}, "The text.") and caplog.text.count("aliases expand") == 1
    else:
        with pytest.raises(UserError, match="aliases expand to more than 1,048,576 characters"):
            readers[place]()
    assert time.process_time() - start < 1


def test_aliases_of_a_usual_size_are_read(load):
    assert load("train: {validate_every: &often 7}\ncheckpoint: {every: *often}").checkpoint.every == 7


def test_continuing_has_a_short_and_gentle_schedule():
    config = load_config("continue", ["model.init_from=some/model"])
    assert config.train.steps <= 20_000 and config.optimizer.lr <= 1e-4 and config.model.layers is None


def test_sizes_follow_the_ones_they_depend_on():
    config = load_config("bpdec-base", ["model.hidden=256", "decoder.layers=5"])
    architecture = architecture_for(config, vocab_size=77)
    assert (architecture.mlp, architecture.heads, architecture.vocab_size) == (1024, 4, 77)
    assert config.decoder.shares == [0.5, 0.5, 1, 1, 1]


@pytest.mark.parametrize(
    ("name", "parameters", "decoder_layers"), [("base", 149_655_232, 2), ("large", 395_881_664, 4)]
)
def test_the_modernbert_presets_have_the_released_models_parameters_and_windows(name, parameters, decoder_layers):
    bpdec, plain = (architecture_for(load_config(f"modernbert-{name}{twin}"), 50_368) for twin in ("", "-plain"))
    assert (bpdec.encoder_only(), bpdec.decoder_layers, plain.max_positions) == (plain, decoder_layers, 8192)
    assert sum(shape.numel() for shape in shapes(plain).values()) == parameters
    specs = [plain.attention_spec(layer)[:2] for layer in range(4)]
    assert specs == [(None, 160e3), (64, 10e3), (64, 10e3), (None, 160e3)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("modern-base", {"window": None}),
        ("modernbert-large model.heads=8 model.family=modern model.hidden=1024", {"mlp": 2624, "window": 128}),
        ("modernbert-large model.hidden=64", {"mlp": None, "window": 128}),
        (
            "modernbert-large model.family=bert model.window=8",
            {"layers": 28, "mlp": None, "rope_theta": None, "window": 8},
        ),
        ("roberta-base model.family=modern", {"export_as": None}),
        ("modernbert-base model.init_from=x", {"layers": None, "window": None, "rope_theta": None}),
        ("modernbert-base-8192", {"layers": None, "window": None, "rope_theta": 160_000}),
        ("modernbert-base-8192 model.init_from=x", {"layers": None, "window": None, "rope_theta": 160_000}),
        ("modernbert-base-8192 model.init_from=null model.init_with=null", {"layers": 22, "window": 128}),
    ],
)
def test_a_preset_gives_way_to_another_model(line, expected):
    preset, *overrides = line.split()
    assert load_config(preset, overrides).model.model_dump(include=set(expected)) == expected


def test_presets():
    depths = {name: load_config(name).decoder.layers for name in preset_names()}
    promised = {"tiny": 2, "bpdec-base": 2, "bpdec-large": 4, "bert-base": 0, "roberta-base": 0, "modern-base": 2}
    assert promised.items() <= depths.items()
    assert load_config("roberta-base").objective.hide == "none"
