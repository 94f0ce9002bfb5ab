"""`model.frozen`: a learnt mix of the layers of an encoder that doesn't change."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from megabpdec.embeddings.contrastive import check_settings
from megabpdec.errors import UserError
from megabpdec.finetune import frozen
from megabpdec.finetune.job import evaluate, finetune, finetune_glue
from megabpdec.finetune.settings import load_settings
from megabpdec.finetune.trainer import shuffled_batches
from megabpdec.scoring.tasks import plan_task, score_task, settings_of, with_plain_names
from megabpdec.study.spec import load_study
from tests.finetune.test_training import CLASSES, prepared
from tests.jobs import command, rare
from tests.study.studies import write_study

FROZEN = ["model.frozen=true", "train.precision=fp32"]


@pytest.fixture(scope="module")
def deep(small_model):
    """Its dropout would show if it were left on, and its norms' gains would show if the mix didn't normalise."""
    folder = small_model(num_hidden_layers=2, initializer_range=0.1, hidden_dropout_prob=0.5)
    tensors, generator = load_file(f"{folder}/model.safetensors"), torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if name.endswith("LayerNorm.weight"):
            tensor.uniform_(1, 3, generator=generator)
    save_file(tensors, f"{folder}/model.safetensors")
    return folder


@pytest.mark.parametrize(("task", "cache_bytes"), [("classify", 1 << 20), ("ner", 30_000)])
def test_training_is_that_of_a_plain_loop_over_elmos_formula(deep, toy_data, monkeypatch, task, cache_bytes):
    monkeypatch.setattr(frozen, "CACHE_BYTES", cache_bytes)  # for ner, only a few samples fit
    options = ["train.epochs=2", "train.global_batch=5", "train.micro_batch=3", "optimizer.warmup=0"]
    samples, new_trainer = prepared(task, deep, toy_data(task), [*FROZEN, *options, "optimizer.clip=0"])
    samples, ours, passes = samples[:10], new_trainer(), []
    encoder = transformers.BertModel.from_pretrained(deep).double().requires_grad_(False)
    s, gamma, weight, bias = (
        each.detach().double().requires_grad_()
        for each in (torch.zeros(3), torch.ones(()), *ours.model.output.parameters())
    )

    def logits(sample):
        states = encoder(torch.tensor(sample.inputs.ids)[None].long(), output_hidden_states=True).hidden_states
        normalised = [(h - h.mean(-1, True)) / (h.var(-1, False, True) + 1e-5).sqrt() for h in states]
        mixed = gamma * sum(share * h[0] for share, h in zip(s.exp() / s.exp().sum(), normalised, strict=True))
        return (mixed if task == "ner" else mixed.mean(0, True)) @ weight.T + bias

    groups = [{"params": [weight], "weight_decay": 0.01}, {"params": [s, gamma, bias], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, eps=1e-6)
    for lr, chosen in zip([0.1, 0.075, 0.05, 0.025], shuffled_batches(10, 5, seed=5), strict=False):
        optimizer.zero_grad()
        targets = torch.cat([torch.tensor(samples[index].target) for index in chosen])
        F.cross_entropy(torch.cat([logits(samples[index]) for index in chosen]), targets).backward()
        optimizer.param_groups[0]["lr"] = optimizer.param_groups[1]["lr"] = lr
        optimizer.step()

    ours.encoder.model.register_forward_hook(lambda _, __, output: passes.extend(output.last_hidden_state))
    list(ours.train(samples, 0.1, seed=5))
    assert len(passes) == 10 if task == "classify" else 10 < len(passes) < 20
    assert not any(states.requires_grad for states in passes)
    assert ours.layer_weights() == pytest.approx(s.softmax(0).tolist(), abs=1e-4) and s.abs().max() > 0.01
    for sample, found in zip(samples, ours.predict(samples), strict=True):
        expected = logits(sample).detach().numpy()
        np.testing.assert_allclose(np.atleast_2d(found)[: len(expected)], expected, atol=1e-3)


@pytest.mark.parametrize("task", CLASSES)
def test_the_folder_scores_the_same_here_and_does_not_load_in_transformers(deep, toy_data, tmp_path, task):
    data, output = toy_data(task), tmp_path / "model"
    result = finetune(task, deep, data, output, [*FROZEN, "train.global_batch=8", "train.epochs=2"])
    untrained = finetune(task, deep, data, None, [*FROZEN, "train.steps=1", "optimizer.lr=0"])
    assert result.best_lr == 0.01 and result.score > untrained.score + 15
    again = evaluate(task, str(output), data, None)
    assert again == pytest.approx(result.scores | {"score": result.score, **result.counts}, abs=1e-3)

    saved = load_file(output / "frozen.safetensors")
    weights = json.loads((output / "finetune.json").read_text())["layer_weights"]
    assert weights == pytest.approx(saved["layer_mix.logits"].softmax(0).tolist()) and len(set(weights)) == 3
    for name, tensor in load_file(f"{deep}/model.safetensors").items():
        assert not name.startswith("bert.") or torch.equal(saved[name.removeprefix("bert.")], tensor)
    for prefix in ("AutoModel", "Bert"):
        with pytest.raises(OSError, match="no file named"):
            getattr(transformers, prefix + CLASSES[task]).from_pretrained(output)


def test_the_folder_is_a_base_model_with_the_same_encoder_and_its_mix_is_required(deep, toy_data, tmp_path):
    data, short = toy_data("regress"), ["train.steps=1", "train.precision=fp32"]
    finetune("regress", deep, data, tmp_path / "model", [*FROZEN, *short])
    first, second = (
        finetune("regress", str(base), data, None, [*FROZEN, *short]) for base in (deep, tmp_path / "model")
    )
    assert first.trials == second.trials
    finetune("regress", str(tmp_path / "model"), data, tmp_path / "full", short)
    assert json.loads((tmp_path / "full/config.json").read_text())["architectures"] == ["BertForSequenceClassification"]

    tensors = load_file(tmp_path / "model/frozen.safetensors")
    del tensors["layer_mix.scale"]
    save_file(tensors, tmp_path / "model/frozen.safetensors")
    with pytest.raises(UserError, match=r"lacks the tensor layer_mix\.scale"):
        evaluate("regress", str(tmp_path / "model"), data, None)


def test_an_earlier_result_of_glue_does_not_count_as_frozen(deep, tmp_path):
    (tmp_path / "SST-2").mkdir()
    for split in ("train", "dev"):
        (tmp_path / f"SST-2/{split}.tsv").write_text("sentence\tlabel\nthe\t1\nof\t0\n")
    options, file = ["train.steps=1", "optimizer.lr=1e-2"], tmp_path / "out/sst2/finetune.json"
    finetune_glue(deep, tmp_path, tmp_path / "out", options)
    stored = json.loads(file.read_text())
    del stored["settings"]["model.frozen"]
    file.write_text(json.dumps(stored))
    assert finetune_glue(deep, tmp_path, tmp_path / "out", options)["sst2"].score == stored["score"]
    with pytest.raises(UserError, match=r"trained with model\.frozen=False"):
        finetune_glue(deep, tmp_path, tmp_path / "out", [*options, "model.frozen=true"])


@pytest.mark.parametrize(
    ("overrides", "rates"),
    [
        ("", [1e-4, 2e-4]),
        ("finetune.model.frozen=true", [1e-2, 1e-2]),
        ("sst2.model.frozen=true", [1e-2, 2e-4]),
        ("finetune.model.frozen=true finetune.optimizer.lr=3e-3", [3e-3, 3e-3]),
        ("finetune.model.frozen=true rte.model.frozen=false", [1e-2, 2e-4]),
    ],
)
def test_a_studys_rates_for_full_fine_tuning_are_not_used_on_a_frozen_encoder(tmp_path, overrides, rates):
    tasks = {"sst2": None, "rte": {"optimizer.lr": 2e-4}}
    spec = load_study(
        str(write_study(tmp_path, "data", finetune={"optimizer.lr": 1e-4}, tasks=tasks)), overrides.split()
    )
    listed = with_plain_names(spec.tasks, spec.finetune)
    assert [lr for task, own in listed.items() for lr in settings_of(task, own).optimizer.lr] == rates


def test_a_list_of_tasks_stores_the_layer_weights(deep, toy_data):
    plan = plan_task("classify", [*FROZEN, "train.steps=2"], [toy_data("classify")], [])
    assert sum(score_task("classify", deep, plan)["layer_weights"]) == pytest.approx(1)
    with pytest.raises(UserError, match="trains the encoder itself"):
        check_settings([], load_settings(FROZEN, {}))


@pytest.mark.parametrize("task", [rare("ner")])
def test_two_ranks_learn_the_mix_that_one_does(deep, toy_data, tmp_path, task):
    data, options = toy_data(task), [*FROZEN, "data.train_rows=15", "train.global_batch=7", "optimizer.eps=1e-4"]
    alone = finetune(task, deep, data, None, options).best_trial
    arguments = [task, "--model", deep, "--data", data, "--output", tmp_path / "two", *options, "--json"]
    found = command("finetune", *arguments, ranks=2).json()
    assert [found["score"], *found["layer_weights"]] == pytest.approx([alone.score, *alone.layer_weights], abs=1e-4)
