import pytest
import torch
import transformers

from megabpdec.config import Config, load_config
from megabpdec.optim.lr_scheduler import get_lr


def learning_rate(config, step):
    return get_lr(config.optimizer, step, config.train.steps)


@pytest.mark.parametrize(
    ("schedule", "peer", "options"),
    [
        ("linear", transformers.get_linear_schedule_with_warmup, {"num_training_steps": 50}),
        ("cosine", transformers.get_cosine_schedule_with_warmup, {"num_training_steps": 50}),
        ("wsd", transformers.get_wsd_schedule, {"num_decay_steps": 15, "num_stable_steps": 30, "decay_type": "linear"}),
        (
            "1-sqrt",
            transformers.get_wsd_schedule,
            {"num_decay_steps": 45, "num_stable_steps": 0, "decay_type": "1-sqrt"},
        ),
        (
            "wsd optimizer.cooldown_shape=1-sqrt",
            transformers.get_wsd_schedule,
            {"num_decay_steps": 15, "num_stable_steps": 30, "decay_type": "1-sqrt"},
        ),
        ("constant", transformers.get_constant_schedule_with_warmup, {}),
    ],
)
@pytest.mark.parametrize("warmup", ["5", "0.1"])
def test_it_is_transformers_schedule_without_the_wasted_first_step(schedule, peer, options, warmup):
    config = load_config("tiny", f"train.steps=50 optimizer.schedule={schedule} optimizer.warmup={warmup}".split())
    factor = peer(torch.optim.SGD([torch.zeros(1)]), num_warmup_steps=5, **options).lr_lambdas[0]
    expected = [2e-3 * factor(step if step <= 5 else step - 1) for step in range(1, 51)]
    assert [learning_rate(config, step) for step in range(1, 51)] == pytest.approx(expected)


def test_it_falls_towards_the_final_rate():
    config = load_config("bpdec-base", ["optimizer.final_lr=1e-5"])
    assert learning_rate(config, config.train.steps) == pytest.approx(1e-5, rel=1e-4)


@pytest.mark.parametrize(("cooldown", "halfway"), [("1.0", 0.5), ("1e0", 0.5), ("100", 0.5), ("0.5", 1), ("2", 1)])
def test_a_cooldown_of_1_0_is_the_whole_run(cooldown, halfway):
    config = load_config("tiny", ["train.steps=100", "optimizer.warmup=0", f"optimizer.cooldown={cooldown}"])
    for each in (config, Config.model_validate_json(config.model_dump_json())):
        assert learning_rate(each, 51) == pytest.approx(2e-3 * halfway)
