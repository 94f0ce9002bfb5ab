"""Against megatron-core's own BertModel, on real ranks: what it saves, and what it loads."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoModelForPreTraining

from megabpdec.convert.export import export_megatron, import_model
from megabpdec.convert.megatron.checkpoint import MegatronLayout
from megabpdec.convert.sources import open_model
from megabpdec.errors import UserError
from megabpdec.model.init import shapes
from tests.convert.helpers import assert_same_loss, hf_model
from tests.jobs import command
from tests.models import model_with

pytestmark = pytest.mark.slow  # importing megatron-core takes over ten seconds

ARGS = {
    "num_layers": 4,
    "hidden_size": 24,
    "ffn_hidden_size": 40,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "padded_vocab_size": 512,
    "layernorm_epsilon": 1e-3,
    "bias_gelu_fusion": False,
    "bert_binary_head": True,
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
}
SPLIT = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
SAVED = {
    "whole": {"args": ARGS},
    "split": {"args": ARGS | SPLIT},
    "virtual": {"args": ARGS | SPLIT, "chunks": 2},
    "fused": {"args": ARGS | {"bias_gelu_fusion": True, "bert_binary_head": False, "tensor_model_parallel_size": 4}},
}
LAYOUTS = [MegatronLayout(1, 1), MegatronLayout(2, 2), MegatronLayout(1, 4)]
GENERATOR = torch.Generator().manual_seed(0)
IDS, TYPES = (torch.randint(limit, (2, 64), generator=GENERATOR) for limit in (300, 2))


def close(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def exported():
    shape = {"num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 300}
    return hf_model("megatron-bert", AutoModelForPreTraining, **shape)


@pytest.fixture(scope="module")
def megatron(tmp_path_factory, exported):
    """The folder in which Megatron has done every task. It takes seconds to import, so it runs once."""
    folder = tmp_path_factory.mktemp("megatron")
    exported.save_pretrained(folder / "hf")
    tasks = dict(SAVED)
    for layout in LAYOUTS:
        export_megatron(folder / "hf", folder / f"{layout}", None, layout)
        tasks[f"{layout}"] = {"load": f"{folder}/{layout}/release"}
    (folder / "tasks.json").write_text(json.dumps(tasks))
    torch.save({"ids": IDS, "types": TYPES}, folder / "inputs.pt")
    job = [sys.executable, Path(__file__).with_name("megatron_job.py"), folder]
    done = subprocess.run(job, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


@pytest.mark.parametrize("kind", ["torch", "torch_dist"])
@pytest.mark.parametrize("saved", ["whole", "split", "virtual"])
def test_its_checkpoints_import_with_equal_logits(megatron, tmp_path, saved, kind):
    facts = import_model(str(megatron / saved / kind), tmp_path)
    assert facts["largest_logit_difference"] < 2e-5
    ours = AutoModelForPreTraining.from_pretrained(tmp_path)(IDS, token_type_ids=TYPES)
    close((ours.prediction_logits, ours.seq_relationship_logits), torch.load(megatron / f"{saved}.outputs"))


@pytest.mark.parametrize("kind", ["torch", "torch_dist"])
def test_its_default_of_two_gelus_is_kept_though_transformers_has_one(megatron, tmp_path, kind):
    expected, _ = torch.load(megatron / "fused.outputs")
    facts = import_model(str(megatron / "fused" / kind), tmp_path / "imported")
    assert facts["largest_encoder_difference"] < 2e-5 < facts["largest_logit_difference"]
    export_megatron(tmp_path / "imported", tmp_path / "again", None, MegatronLayout(2, 1))
    hidden = AutoModelForMaskedLM.from_pretrained(tmp_path / "imported").bert(IDS).last_hidden_state
    for folder in ("imported", "again"):
        source = open_model(str(tmp_path / folder))
        ours = model_with(source.architecture, {name: source.read(name) for name in shapes(source.architecture)})
        close(ours.head.logits(hidden), expected)
    written = torch.load(tmp_path / "again/release/mp_rank_00/model_optim_rng.pt", weights_only=False)
    assert not written["args"].bert_binary_head and not any("tokentype" in key for key in written["model"])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_it_loads_our_export_and_gives_padding_no_probability(megatron, exported, layout):
    logits, pair_logits = torch.load(megatron / f"{layout}.outputs")
    reference = exported(IDS, token_type_ids=TYPES)
    close((logits[..., :300], pair_logits), (reference.prediction_logits, reference.seq_relationship_logits))
    assert logits.shape[-1] == {1: 384, 2: 512}[layout.tensor] and logits.softmax(-1)[..., 300:].max() == 0


def test_a_run_starts_from_it_without_its_padding(megatron, manual, tmp_path):
    import_model(str(megatron / "split/torch"), tmp_path / "imported")
    reference = AutoModelForMaskedLM.from_pretrained(tmp_path / "imported")
    for name, source in {"direct": megatron / "split/torch_dist", "later": tmp_path / "imported"}.items():
        settings = [f"data.train={manual}/all", f"model.init_from={source}"]
        assert_same_loss(reference, settings, tmp_path / name, vocab_size=509)
    import_model(str(megatron / "split/torch"), tmp_path / "trimmed", tokenizer=f"{manual}/tokenizer")
    close(AutoModelForMaskedLM.from_pretrained(tmp_path / "trimmed")(IDS).logits, reference(IDS).logits[..., :509])


def test_one_without_arguments_needs_its_heads_and_no_megatron(megatron, tmp_path):
    bare = shutil.copytree(megatron / "split/torch_dist/iter_0000007", tmp_path / "bare")
    torch.save({}, bare / "common.pt")
    arguments = ["import", bare, "--output", tmp_path / "out"]
    assert "num_attention_heads=" in command(*arguments).error()
    given = ["num_attention_heads=4", "layernorm_epsilon=1e-3", "bias_gelu_fusion=false"]
    command(*arguments, *given, "openai_gelu=false", "apply_layernorm_1p=false", before=forbid_megatron).check()
    ours = AutoModelForMaskedLM.from_pretrained(tmp_path / "out")(IDS, token_type_ids=TYPES)
    close(ours.logits, torch.load(megatron / "split.outputs")[0])


def forbid_megatron():
    sys.modules["megatron"] = None


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [("torch", "mp_rank_01_001/*"), ("torch_dist", "__0_0.distcp"), ("torch_dist", ".metadata")],
)
def test_a_truncated_or_missing_file_is_named(megatron, tmp_path, kind, pattern):
    copy = shutil.copytree(megatron / "split" / kind, tmp_path / "copy")
    path = next((copy / "iter_0000007").glob(pattern))
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(UserError, match=f"{path} is truncated or damaged"):
        import_model(str(copy), tmp_path / "out")
    path.unlink()
    with pytest.raises(UserError, match=f"{path} is missing"):
        import_model(str(copy), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]
