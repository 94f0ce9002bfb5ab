"""A setting that the other settings leave without effect gets one warning."""

import pytest

from megabpdec.config import load_config
from megabpdec.config.loading import preset_names
from megabpdec.distributed.context import DistContext
from megabpdec.training.ineffective_settings import warn_about_ineffective_settings
from megabpdec.training.preflight import checked_run
from tests.models import architecture_for

LOCAL = "model.window=8 model.layer_types=local model.local_rope_theta=500"


def warn(config):
    warn_about_ineffective_settings(config, architecture_for(config))


@pytest.mark.parametrize(
    ("setting", "without_effect", "with_effect"),
    [
        ("data.split_by=end", "", "data.split=9,1"),
        ("data.short_share=0.5", "", "data.format=segment-pair"),
        ("data.skip=2001-2002", "", "train.steps=2001"),
        ("model.rope_theta=5e4", "model.family=bert", ""),
        ("model.rope_theta=5e4", f"{LOCAL} decoder.layers=0", LOCAL),
        ("model.local_rope_theta=5e4", "", "model.family=ultrabert"),
        ("model.layer_types=local", "", "model.window=8"),
        ("model.window=8", "model.layers=1", ""),
        ("model.window=126", "", "data.seq_len=65"),
        ("model.norm_bias=true", "model.norm=rms_norm", ""),
        ("model.head_activation=relu", "model.family=eurobert", ""),
        ("model.lm_head_size=9", "", "model.family=ultrabert"),
        ("model.layers_per_group=2", "", "model.family=albert"),
        ("train.validate_every=5", "", "data.split=9,1"),
        ("train.profile=2001-2002", "", "train.steps=2001"),
        ("decoder.mix=0.5", "decoder.layers=0", ""),
        ("decoder.mix_by=blend", "decoder.mix=1", ""),
        ("decoder.unmask=0.2,1", "objective.hide=none", ""),
        ("objective.hide=mask", "objective.kind=causal", ""),
        ("objective.handover=0.5", "decoder.layers=0 objective.hide=none", "decoder.layers=0"),
        ("objective.handover_every=5", "objective.handover=0", ""),
        ("objective.ngram_words=4", "objective.unit=word", "objective.kind=permutation"),
        ("objective.span_p=0.5", "", "objective.unit=span"),
        ("optimizer.cooldown=0.5", "optimizer.schedule=cosine", ""),
        ("parallel.sequence=true", "", "parallel.tensor=2"),
        ("checkpoint.milestones=3000", "", "train.steps=3000"),
        ("run.stop_step=3000", "", "train.steps=4000"),
    ],
)
def test_it_warns_only_where_the_setting_does_nothing(caplog, setting, without_effect, with_effect):
    warn(load_config("tiny", [setting, *with_effect.split()]))
    assert not caplog.messages
    warn(load_config("tiny", [setting, *without_effect.split()]))
    assert [message.partition(" has no effect, since ")[0] for message in caplog.messages] == [setting.split("=")[0]]


@pytest.mark.parametrize(("layers", "warnings"), [(2, 1), (3, 0)])
def test_more_layer_types_than_layers(caplog, layers, warnings):
    warn(load_config("tiny", ["model.window=8", "model.layer_types=local,global,local", f"model.layers={layers}"]))
    assert caplog.text.count("its end has no effect") == warnings


def test_the_data_for_the_model_cards_loss_gets_no_warning(caplog):
    settings = ["train.validate_every=0", "data.valid=held-out", "train.validate_rows=5"]
    warn(load_config("tiny", settings))
    assert not caplog.messages


def test_no_preset_warns(caplog):
    for name in preset_names():
        warn(load_config(name))
    assert not caplog.messages


def test_train_warns_of_the_users_settings_and_not_of_those_that_it_fills_in(trainings, tmp_path, caplog):
    settings = [f"model.init_from={trainings.once().folder}", "model.new_tokenizer=true", "parallel.sequence=true"]
    config = load_config("tiny", [*trainings.settings, *settings, "objective.hide=none", f"run.dir={tmp_path}"])
    checked_run(config, DistContext(), ["node"])
    warned = [message.split()[0] for message in caplog.messages if ", since " in message]
    assert warned == ["model.new_tokenizer", "parallel.sequence"]
