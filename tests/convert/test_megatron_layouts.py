"""Layouts that megatron-core doesn't write. They are built here by hand, from a `transformers` model."""

from argparse import Namespace
from collections import OrderedDict, defaultdict
from io import BytesIO
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as distributed_checkpoint
from transformers import AutoModelForPreTraining, AutoTokenizer

from megabpdec.convert.export import export_megatron, import_model
from megabpdec.convert.megatron.checkpoint import MegatronLayout
from megabpdec.convert.megatron.files import read_torch_file
from megabpdec.convert.sources import open_model
from megabpdec.errors import UserError
from tests.convert.helpers import combinations, hf_model, write_run
from tests.jobs import command

LAYERS, HEADS, HEAD_SIZE = 4, 4, 6
ARGS = {"num_attention_heads": HEADS, "layernorm_epsilon": 1e-12, "bias_gelu_fusion": False}
SPELLINGS = {
    "2020": {"encoder": "transformer", "attention": "attention", "norm": "layernorm"},
    "2021": {"encoder": "encoder", "attention": "self_attention", "norm": "layernorm"},
    "2023": {"encoder": "encoder", "attention": "self_attention", "norm": "norm"},
}


@pytest.fixture(scope="module")
def model():
    return hf_model("megatron-bert", AutoModelForPreTraining, num_hidden_layers=LAYERS, num_attention_heads=HEADS)


def qkv_rows(version, heads):
    """A shard's rows, as (query, key or value; head; feature)."""
    kinds, features = range(3), range(HEAD_SIZE)
    if version == 0:
        return list(product(kinds, heads, features))
    if version == 1:
        return [(kind, head, feature) for head, feature, kind in product(heads, features, kinds)]
    return [(kind, head, feature) for head, kind, feature in product(heads, kinds, features)]


def legacy_shard(model, rank, tp_size, stage, stages, version, encoder, attention, norm, minus=0):
    def whole(module, prefix=""):
        return {prefix + kind: tensor for kind, tensor in module.state_dict().items()}

    def gains(module, prefix, minus=minus):
        return {f"{prefix}.weight": module.weight - minus, f"{prefix}.bias": module.bias}

    def share(tensor, dimension=0):
        return tensor.chunk(tp_size, dimension)[rank]

    bert, head, stack = model.bert, model.cls.predictions, OrderedDict()
    for index, layer in enumerate(bert.encoder.layer[stage * LAYERS // stages :][: LAYERS // stages]):
        projections, at = layer.attention.self, f"layers.{index}"
        rows = qkv_rows(version, share(torch.arange(HEADS)).tolist())
        for kind in ("weight", "bias"):
            three = [getattr(linear, kind) for linear in (projections.query, projections.key, projections.value)]
            stack[f"{at}.{attention}.query_key_value.{kind}"] = torch.stack(
                [three[k][h * HEAD_SIZE + f] for k, h, f in rows]
            )
            stack[f"{at}.mlp.dense_h_to_4h.{kind}"] = share(getattr(layer.intermediate.dense, kind))
        for name, linear in {
            f"{attention}.dense": layer.attention.output.dense,
            "mlp.dense_4h_to_h": layer.output.dense,
        }.items():
            stack |= {f"{at}.{name}.weight": share(linear.weight, 1), f"{at}.{name}.bias": linear.bias}
        stack |= gains(layer.attention.ln, f"{at}.input_{norm}") | gains(layer.ln, f"{at}.post_attention_{norm}")

    words = {"weight": share(bert.embeddings.word_embeddings.weight)}
    shard = {"language_model": {encoder: stack}}
    if stage == 0:
        shard["language_model"]["embedding"] = {
            "word_embeddings": words,
            "position_embeddings": whole(bert.embeddings.position_embeddings),
            "tokentype_embeddings": whole(bert.embeddings.token_type_embeddings),
        }
    if stage == stages - 1:
        stack |= gains(bert.encoder.ln, f"final_{norm}")
        shard["language_model"]["pooler"] = whole(bert.pooler)
        shard["lm_head"] = {"bias": share(head.bias)} | whole(head.transform.dense, "dense.")
        shard["lm_head"] |= gains(head.transform.LayerNorm, norm, minus * (norm == "norm"))
        shard["binary_head"] = whole(model.cls.seq_relationship)
        shard |= {"word_embeddings_for_head": words} if stage else {}
    return shard


def save_legacy(model, folder, tp_size=1, stages=1, version=3, spelling="2023", edit=lambda shard: None, **args):
    for rank, stage in product(range(tp_size), range(stages)):
        minus = int(args.get("apply_layernorm_1p", 0))
        shard = legacy_shard(model, rank, tp_size, stage, stages, version, **SPELLINGS[spelling], minus=minus)
        content = {"args": Namespace(**ARGS | args), "model": shard} | {"checkpoint_version": float(version)}
        if version == 0:
            del content["checkpoint_version"]
        edit(content)
        path = folder / "release" / (f"mp_rank_{rank:02}" + f"_{stage:03}" * (stages > 1)) / "model_optim_rng.pt"
        path.parent.mkdir(parents=True)
        torch.save(content, path, _use_new_zipfile_serialization=spelling != "2020")
    (folder / "latest_checkpointed_iteration.txt").write_text("release\n")
    return str(folder)


def assert_imports_as(model, source, folder):
    import_model(source, folder)
    again = AutoModelForPreTraining.from_pretrained(folder)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("layout", "release"),
    combinations([(2, 2), (4, 1), (1, 1)], [(0, "2020"), (1, "2020"), (2, "2021"), (3, "2023")]),
    ids=str,
)
def test_the_legacy_model_in_every_qkv_order(model, tmp_path, layout, release):
    assert_imports_as(model, save_legacy(model, tmp_path, *layout, *release), tmp_path / "out")


@pytest.mark.parametrize("spelling", ["2021", "2023"])
def test_gains_that_are_stored_minus_one(model, tmp_path, spelling):
    assert_imports_as(model, save_legacy(model, tmp_path, spelling=spelling, apply_layernorm_1p=True), tmp_path / "out")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_unstacked_layers_with_the_arguments_inside_the_shards(model, tmp_path):
    model.save_pretrained(tmp_path / "hf")
    export_megatron(tmp_path / "hf", tmp_path / "core", None, MegatronLayout())
    saved = torch.load(tmp_path / "core/release/mp_rank_00/model_optim_rng.pt", weights_only=False)
    others = {
        "optimizer.state.exp_avg.output_layer.bias": torch.ones(3),
        "common_state/shard_0_1": [{"args": saved["args"]}],
    }
    planner = distributed_checkpoint.DefaultSavePlanner(flatten_state_dict=False)
    distributed_checkpoint.save(saved["model"] | others, checkpoint_id=tmp_path / "dist", planner=planner, no_dist=True)
    assert_imports_as(model, str(tmp_path / "dist"), tmp_path / "out")


def test_nothing_that_a_pickle_names_is_run(model, tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    def add_objects(content):
        content["args"].hook = content["optimizer"] = Touches()
        content["rerun_state_machine"] = defaultdict(list, stats=[{1, 2}, BytesIO(b"state"), slice(3)])

    for spelling in ("2020", "2023"):
        source = save_legacy(model, tmp_path / spelling, spelling=spelling, edit=add_objects)
        assert_imports_as(model, source, tmp_path / spelling / "out")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_views_and_parameters_read_as_torch_reads_them(tmp_path, dtype, is_zip):
    buffer = torch.arange(40).to(dtype)
    marked, parameter = buffer[1:3], torch.nn.Parameter(buffer[30:])
    marked.partition_dim = parameter.partition_dim = 0
    tensors = [torch.arange(3), buffer[4:28].view(4, 6).T, buffer[::3], marked, parameter, torch.nn.Parameter(buffer)]
    torch.save(tensors, tmp_path / "saved.pt", _use_new_zipfile_serialization=is_zip)
    read = [stored.read() for stored in read_torch_file(tmp_path / "saved.pt")]
    torch.testing.assert_close(read, [tensors[0], *(tensor.detach().float() for tensor in tensors[1:])], rtol=0, atol=0)


def untie(content):
    content["model"]["word_embeddings_for_head"] = {"weight": torch.ones(512, 24)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm=True"),
        ({"position_embedding_type": "rope"}, "position_embedding_type=rope"),
        ({"num_attention_heads": 5}, "among 5 heads"),
        ({"num_layers": 8}, "records 8 layers, but holds 4"),
        ({"tensor_model_parallel_size": 2}, "has the files of 1"),
        ({"edit": lambda content: content["model"]["lm_head"].update(bias=torch.ones(512).char())}, "stored as int8"),
        ({"edit": untie}, "output matrix differs"),
        ({"edit": lambda content: content["model"].pop("lm_head")}, "isn't a checkpoint of Megatron's BERT"),
        ({"edit": lambda content: content["model"]["lm_head"].pop("bias")}, "lacks the tensor output_layer.bias"),
        ({"edit": lambda content: content["model"].update(gate=torch.ones(1))}, "no counterpart to its tensor gate"),
    ],
)
def test_what_we_cannot_reproduce_is_refused(model, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        open_model(save_legacy(model, tmp_path, **options))


@pytest.mark.parametrize("key", ["layernorm_epsilon", "bias_gelu_fusion"])
def test_an_argument_that_is_not_recorded_is_asked_for(model, tmp_path, key):
    source = save_legacy(model, tmp_path, edit=lambda content: delattr(content["args"], key))
    with pytest.raises(UserError, match=f"example has {key}="):
        open_model(source)
    assert open_model(source, megatron_arguments=[f"{key}={ARGS[key]}"]).architecture.norm_eps == 1e-12


def test_copies_that_drifted_apart_are_averaged_only_when_asked(model, tmp_path):
    drifts = iter([0.25, -0.25])

    def drift(content):
        content["model"]["lm_head"]["dense.bias"] = content["model"]["lm_head"]["dense.bias"] + next(drifts)

    source = save_legacy(model, tmp_path, tp_size=2, edit=drift)
    with pytest.raises(UserError, match=r"copies of lm_head\.dense\.bias .* average_copies=true"):
        open_model(source)
    averaged = open_model(source, megatron_arguments=["average_copies=true"]).read("head.dense.bias")
    torch.testing.assert_close(averaged, model.cls.predictions.transform.dense.bias)


def test_an_argument_that_changes_nothing_gets_a_warning(model, tmp_path, caplog):
    open_model(save_legacy(model, tmp_path), megatron_arguments=["average_copies=true", "layernorm_epsilon=1e-12"])
    assert "average_copies=true has no effect" in caplog.text and "layernorm_epsilon=1e-12 has no effect" in caplog.text


def test_the_trained_length_outlasts_an_import_without_a_tokenizer(model, manual, tmp_path):
    import_model(save_legacy(model, tmp_path / "source", seq_length=48), tmp_path / "bare")
    import_model(str(tmp_path / "bare"), tmp_path / "whole", tokenizer=f"{manual}/tokenizer")
    export_megatron(tmp_path / "whole", tmp_path / "again", None, MegatronLayout())
    for folder in ("whole", "again/tokenizer"):
        assert AutoTokenizer.from_pretrained(tmp_path / folder).model_max_length == 48


def test_a_run_is_exported_in_a_chosen_layout_and_read_back(trainings, tmp_path_factory, tmp_path, tokenizer):
    run = write_run(tmp_path_factory.mktemp("run"), trainings.settings, "model.family=megatron")
    with pytest.raises(UserError, match="--tensor 4 doesn't divide the 50 MLP features"):
        export_megatron(run.folder, tmp_path, None, MegatronLayout(tensor=4))
    options = ["--format", "megatron", "--tensor", 2, "--pipeline", 2]
    outcome = command("export", run.folder, *options, "--output", tmp_path, "--json")
    assert outcome.json()["largest_logit_difference"] < 1e-6 and "random classifier and pooler" in outcome.stderr
    again = open_model(str(tmp_path))
    assert again.tokenizer.fingerprint == tokenizer.fingerprint
    assert all(torch.equal(again.read(name), run.weights[name]) for name in again.encoder_names())
