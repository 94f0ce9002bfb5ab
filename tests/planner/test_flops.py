"""The FLOP count, against PyTorch's counter for the linear layers and dense masks for attention."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megabpdec.config import load_config
from megabpdec.model.attention import Attention
from megabpdec.model.flops import PASSES, flops_per_token, training_flops
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec.training.out_of_memory import stages_of
from tests.data.test_packing import write_by_hand
from tests.models import architecture_for, model_with, rough_weights
from tests.objectives.cases import CASES, prepared

ANY_MIX = "model.export_as=none"
LOCAL = "model.window=11 model.layer_types=[local]"
ALBERT = "model.family=albert model.embedding_size=12"


def dense_mask(attention, context):
    varlen, radius = context.varlen, attention.spec.radius
    key_counts, query_counts = varlen.cu_seqlens_k.diff().tolist(), varlen.cu_seqlens_q.diff().tolist()
    by_sequence = zip(key_counts, varlen.limits.split(query_counts), strict=True)
    mask = torch.block_diag(*(torch.arange(keys) < limits[:, None] for keys, limits in by_sequence))
    distances = (context.query_positions.gather()[:, None] - context.key_positions.gather()).abs()
    return mask if radius is None else mask & (distances.long() <= radius)


def counted_flops(architecture, batch):
    """A forward pass without attention, plus two dot products for each entry of each attention's mask."""
    model, masks = model_with(architecture, rough_weights(architecture), attend=lambda query, *_: query), []
    for module in model.modules():
        if isinstance(module, Attention):
            module.register_forward_pre_hook(lambda attention, inputs: masks.append(dense_mask(attention, inputs[1])))
    with FlopCounterMode(display=False) as counter, torch.no_grad():  # or the loss would make its gradients too
        model(batch)
    return counter.get_total_flops() + 4 * architecture.hidden * sum(int(mask.sum()) for mask in masks)


@pytest.mark.parametrize(
    "settings",
    [
        "model.family=bert",
        "model.family=modern model.window=8",
        "model.family=modern model.window=1000000",
        "model.family=eurobert model.kv_heads=2",
        "model.family=ultrabert model.window=2 model.kv_heads=1 model.lm_head_size=45",
        ALBERT,
        f"{ALBERT} model.lm_head=two_layer model.tie_embeddings=false",
        f"{ALBERT} model.lm_head=none model.tie_embeddings=false",
        f"{LOCAL} objective.hide=mask objective.rate=0.4",
        CASES["emd"],
        CASES["cross"],
        f"{ALBERT} {LOCAL} model.kv_heads=2 {CASES['cross']}",
        *(f"{LOCAL} {CASES[name]}" for name in ("emd", "two-way", "prefix", "span", "cm3")),
    ],
)
def test_a_batchs_count_is_exact(gapped, settings):
    run = prepared(gapped, f"{settings} {ANY_MIX}")
    samples = run.train_data.read(np.arange(16))
    batch, padded = run.objective(samples, Capacity()), run.objective(samples, Capacity(19, 8))
    expected = PASSES * counted_flops(run.architecture, batch)
    assert (
        training_flops(run.architecture, batch) == training_flops(run.architecture, padded) == pytest.approx(expected)
    )


@pytest.mark.parametrize(
    "objective", ["", CASES["emd"], CASES["causal"], CASES["prefix"], "objective.kind=prefix decoder.kind=cross"]
)
@pytest.mark.parametrize("window", [0, 64, 600])
def test_the_expected_count_is_that_of_full_samples(trainings, tokenizer, tmp_path, objective, window):
    """At this length and width, attention is most of the work."""
    write_by_hand(tmp_path / "full", [[[100] * 510]] * 40)
    data = f"data.train={tmp_path / 'full'} data.tokenizer={tokenizer.name} data.seq_len=512 model.max_positions=512"
    run = prepared(trainings, f"{ALBERT} {LOCAL} {ANY_MIX} model.window={window} {data} {objective}")
    batch = run.objective(run.train_data.read(np.arange(256)), Capacity())
    per_token = PASSES * sum(flops_per_token(run.architecture, ObjectiveSpec.of(run.config)).values())
    assert training_flops(run.architecture, batch) == pytest.approx(256 * 512 * per_token, rel=0.07)


def test_a_pipeline_stage_takes_more_local_layers_than_global_ones():
    types = "model.layer_types=[global,global,local,local,local,local,local,local]"
    settings = f"model.family=modern model.layers=8 model.window=128 {types} data.seq_len=8192 parallel.pipeline=2"
    config = load_config("bert-base", [*settings.split(), "model.max_positions=8192"])
    stages = stages_of(config, architecture_for(config, vocab_size=100), 2, "bf16", on_gpu=True)
    assert [len(stage.blocks) for stage in stages] == [2, 6]
