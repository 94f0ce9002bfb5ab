"""`megabpdec plan`, against the rules of `train` and against sums done by hand."""

import json

import pytest
from typer.testing import CliRunner

from megabpdec.cli import app
from megabpdec.config import load_config
from megabpdec.distributed.parallel_dims import check_parallel_dims
from megabpdec.errors import UserError
from megabpdec.training.dataloader import MicroBatchSampler
from megabpdec.utils.resources import GPUS, find_gpu
from tests.jobs import command
from tests.models import architecture_for

FOUR_BILLION = "bpdec-large model.family=megatron model.layers=48 model.hidden=2560 train.global_batch=4096"


def printed(words):
    return CliRunner().invoke(app, ["plan", *words.split()], catch_exceptions=False).stdout


def plan(words):
    return json.loads(printed(f"{words} --json --top 999"))


@pytest.mark.parametrize(
    ("model", "gpus"),
    [
        ("bpdec-base", 1),
        ("bert-base", 24),
        ("modernbert-base model.kv_heads=3 model.export_as=none data.seq_len=8192", 4),
        pytest.param(FOUR_BILLION, 512, marks=pytest.mark.slow),
    ],
)
def test_every_layout_fits_and_its_overrides_give_it(model, gpus):
    found, (preset, *settings) = plan(f"{model} --gpus {gpus} --gpu a100-40"), model.split()
    days = [layout["estimated_days"] for layout in found["layouts"]]
    assert days and days == sorted(days)
    for layout in found["layouts"]:
        config = load_config(preset, [*settings, *layout["overrides"]])
        check_parallel_dims(config.parallel, architecture_for(config), gpus)
        assert config.parallel.model_dump().items() <= layout.items() and config.train.recompute == layout["recompute"]
        assert layout["data"] * layout["tensor"] * layout["pipeline"] == gpus and 8 % layout["tensor"] == 0
        sampler = MicroBatchSampler.evenly(
            config.train.global_batch, 0, layout["data"], config.train.micro_batch, 1, True
        )
        assert sampler.micro_batch == layout["micro_batch"]
        assert sampler.num_micro_batches(config.train.global_batch) == layout["micro_batches"]
        assert layout["memory_bytes"]["peak"] <= found["usable_bytes"] < 39 * 2**30


def test_one_gpu_by_hand():
    found = plan("bert-base train.micro_batch=256 --gpus 1 --gpu h200 --utilisation 0.5")
    [layout] = found["layouts"]
    assert found["parameters"] == 109_514_298  # BertForMaskedLM's
    assert layout["bubble"] == 0 and sum(layout["sent_bytes"].values()) == 0
    seconds = 256 * 512 * 588e6 / (989e12 / 2) + 12 * 0.0005 + 109.5e6 / 50e9
    assert layout["estimated_tokens_per_s"] == pytest.approx(256 * 512 / seconds, rel=0.005)
    assert layout["estimated_days"] == pytest.approx(1e6 * seconds / 86_400, rel=0.005)


def test_shared_layers_are_counted_once_and_compute_every_time():
    shared, unshared = (
        plan(f"bert-base model.family=albert model.layer_groups={groups} --gpus 1 --gpu h200") for groups in (1, 12)
    )
    assert shared["parameters"] == 11_221_680  # AlbertForMaskedLM's
    assert shared["layouts"][0]["estimated_days"] == pytest.approx(unshared["layouts"][0]["estimated_days"], rel=0.01)


def test_the_bubble_of_nearly_even_stages_is_the_textbooks():
    settings = "parallel.tensor=1 parallel.pipeline=4 train.micro_batch=32 --vocab-size 100"
    [layout] = plan(f"bert-base {settings} --gpus 4 --gpu a100")["layouts"]
    assert layout["micro_batches"] == 8 and layout["bubble"] == pytest.approx(3 / (8 + 3), abs=0.01)


def test_a_slow_network_moves_the_plan_away_from_data_parallelism():
    fast, slow = (plan(f"bpdec-large --gpus 16 --gpu h100 --network {rate}")["layouts"][0] for rate in (400, 1))
    assert fast["data"] == 16 and slow["pipeline"] > 1
    assert slow["estimated_days"] > fast["estimated_days"]


def test_a_model_too_large_for_its_gpu_is_offloaded():
    [layout] = plan("bpdec-large model.hidden=2560 --gpus 1 --gpu rtx4090")["layouts"]
    assert "parallel.offload=true" in layout["overrides"] and layout["memory_bytes"]["host"] > 12 * 2.2e9


def test_given_settings_are_kept_and_repeated():
    layouts = plan("bpdec-base parallel.zero=3 train.recompute=true --gpus 8 --gpu h100")["layouts"]
    assert sorted(layout["tensor"] for layout in layouts) == [1, 2, 4]
    assert all({"parallel.zero=3", "train.recompute=true"} <= set(layout["overrides"]) for layout in layouts)


def test_the_vocabulary_and_where_it_came_from(manual):
    def vocabulary(words):
        return printed(f"{words} --gpus 1 --gpu h100").splitlines()[0].partition("vocabulary ")[2]

    assert vocabulary("roberta-base") == "50,265 (assumed; see --vocab-size)"
    assert vocabulary(f"tiny data.train={manual}/all") == f"509 (from {manual}/tokenizer)"
    assert vocabulary("tiny data.train=nowhere --vocab-size 1000") == "1,000 (from --vocab-size)"


def test_an_earlier_run_gives_the_shape(trainings):
    run = trainings.once()
    found = plan(f"bpdec-base model.init_from={run.folder} data.seq_len=33 --gpus 1 --gpu h100")
    assert found["parameters"] == sum(tensor.numel() for tensor in run.tensors().values())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tiny --gpus 8 --gpu tpu", "Choose the nearest of b200"),
        ("tiny --gpus 12 --gpu h100", "doesn't fill nodes of 8"),
        ("tiny data.train=nowhere --gpus 8 --gpu h100", "give --vocab-size"),
        ("modernbert-base-8192 model.init_from=nowhere --gpus 8 --gpu h100", "nowhere, which doesn't exist"),
        ("modernbert-base model.norm=rms_norm --gpus 8 --gpu h100", "can't have model.norm=rms_norm.*export_as=none"),
        ("modernbert-base-plain objective.kind=permutation --gpus 8 --gpu h100", "can't be used with sliding windows"),
        ("tiny model.layers=1000 --gpus 8 --gpu h100", "at most 200 layers"),
        ("bpdec-base parallel.tensor=8 --gpus 8 --gpu h100", "12 heads can't be divided"),
        ("bpdec-large parallel.tensor=16 --gpus 16 --gpu h100", "split a tensor-parallel group between nodes"),
        (f"{FOUR_BILLION} parallel.offload=false --gpus 1 --gpu l4", "No layout fits.*leaving out parallel.offload"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(UserError, match=message):
        printed(words)


def test_the_real_command_labels_its_estimates():
    text = command("plan", "bpdec-base", "--gpus", 8, "--gpu", "H100").check().stdout
    assert "tokens/s*" in text and "* An estimate, never measured on a GPU" in text and "40% of 989 TFLOP/s" in text


def test_a_card_is_found_by_its_whole_name():
    assert [find_gpu(f"NVIDIA {gpu.name}") for gpu in GPUS.values()] == list(GPUS.values())
    assert find_gpu("NVIDIA GeForce RTX 4090") == GPUS["rtx4090"] and find_gpu("NVIDIA RTX A4000") is None
