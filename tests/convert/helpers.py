"""Small models to convert: those that `transformers` builds, and checkpoints that are written without training."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from megabpdec.checkpoint.format import WEIGHTS, Progress
from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.checkpoint.writer import CheckpointWriter
from megabpdec.config import load_config
from megabpdec.distributed.context import DistContext
from megabpdec.model.init import shapes
from megabpdec.preprocess.tokenizer_training import TokenizerSpec, train_tokenizer
from megabpdec.training.preview import sequences_of
from megabpdec.training.run import Run
from megabpdec.training.setup import prepare
from tests.jobs import command, overrides
from tests.models import rough_weights

SHAPE = {
    "num_hidden_layers": 3,
    "hidden_size": 24,
    "num_attention_heads": 2,
    "intermediate_size": 40,
    "vocab_size": 512,
}
SPECIAL_IDS = {"pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
_LLAMA_LIKE = {"num_key_value_heads": 2, "rms_norm_eps": 0.003, "attention_bias": True}
DEBERTA_V3 = {  # as in the released config.json
    "relative_attention": True,
    "position_buckets": 256,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "pos_att_type": "p2c|c2p",
    "position_biased_input": False,
}
# For `odd_model`: by model type, settings that differ from the class's defaults wherever they can.
ODD_SETTINGS = {
    "modernbert": {
        **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True),
        "local_attention": 22,
        "global_attn_every_n_layers": 2,
        "global_rope_theta": 777.0,
        "local_rope_theta": 53.0,
        "norm_eps": 0.003,
        "classifier_activation": "silu",
    },
    "eurobert": _LLAMA_LIKE | {"rope_theta": 777.0, "mlp_bias": True},
    "ultrabert": _LLAMA_LIKE
    | {
        "sliding_window": 11,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "rope_theta": [53.0, 777.0] * 2,
        "prediction_head_size": 20,
    },
    "distilbert": {"hidden_dim": 40, "activation": "relu", "sinusoidal_pos_embds": True},
    "camembert": {"type_vocab_size": 1, "layer_norm_eps": 0.003, "hidden_act": "relu"},
    "albert": {"embedding_size": 12, "num_hidden_layers": 3, "num_hidden_groups": 2, "inner_group_num": 2},
    "electra": {"embedding_size": 12, "layer_norm_eps": 0.003, "hidden_act": "relu"},
    "deberta-v2": DEBERTA_V3
    | {"position_buckets": 8, "max_relative_positions": 24, "conv_kernel_size": 3, "conv_act": "tanh"},
    "mpnet": {"max_position_embeddings": 200, "pad_token_id": 1, "layer_norm_eps": 0.003, "hidden_act": "relu"},
}
ODD_T5 = {
    **{"num_layers": 2, "num_decoder_layers": 3, "d_model": 32, "num_heads": 4, "d_kv": 6, "d_ff": 40},
    **{"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12, "layer_norm_epsilon": 0.003},
}
PLAIN_MLM = [
    "decoder.layers=0",
    "objective.hide=none",
    "model.dropout=0",
    "optimizer.lr=0",
    "train.steps=1",
    "train.precision=fp32",
]


def hf_model(model_type, kind=AutoModelForMaskedLM, **settings):
    """With random norms and biases too, since ones and zeros would hide a mix-up."""
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(model_type, **SHAPE | SPECIAL_IDS | settings)).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def odd_model(model_type, kind=AutoModelForMaskedLM, **settings):
    """A random model with ODD_SETTINGS. Its sizes can be split over 2 tensor ranks, and fit the tests' tokenizer."""
    sizes = {"num_hidden_layers": 4, "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 130}
    return hf_model(model_type, kind, **sizes | ODD_SETTINGS.get(model_type, {}) | settings)


def odd_t5(version, kind=AutoModelForSeq2SeqLM, **settings):
    """A random T5 1.0 or 1.1, whose decoder starts from the tests' [CLS]."""
    newer = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if version == "1.1" else {}
    ids = {"vocab_size": 512, "pad_token_id": 0, "eos_token_id": 3, "decoder_start_token_id": 2}
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model("t5", **ODD_T5 | ids | newer | settings)).eval()
    if newer and hasattr(model, "lm_head"):  # transformers 5 ties it whatever the config says
        model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.shared.weight))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def seq2seq_loss(model, sequences):
    """The mean over all the sequences' labels. `transformers` makes the decoder's inputs itself."""
    pairs = [[torch.tensor([each[name]]) for name in ("input_ids", "decoder_labels")] for each in sequences]
    logits = torch.cat([model(ids, labels=labels).logits[0] for ids, labels in pairs])
    return torch.nn.functional.cross_entropy(logits, torch.cat([labels[0] for _, labels in pairs]))


def prepared(*settings):
    return prepare(load_config("tiny", list(settings)), DistContext())


def initial_weights(run):
    return {name: run.start.weights(name) for name in shapes(run.architecture)}


@dataclass
class WrittenRun:
    folder: Path
    run: Run
    weights: dict


def write_run(folder, base_settings, settings=""):
    """A finished run's folder, without training. Its weights are random, or else those of its model.init_from."""
    run = prepared(*base_settings, *overrides(settings))
    weights = initial_weights(run) if run.config.model.init_from else rough_weights(run.architecture, torch.float32)
    progress = Progress(step=run.config.train.steps, handover_steps=len(run.config.handover_steps))
    writer = CheckpointWriter(CheckpointManager(folder), run.checkpoint_metadata(progress), "test")
    writer.publish([writer.write(WEIGHTS, 0, weights)], run.tokenizer, run.start.passthrough)
    return WrittenRun(folder, run, weights)


def make_tokenizer(manual, kind, vocab_size, folder, more_texts=()):
    texts = [json.loads(line)["text"] for line in (manual / "text.jsonl").read_text().splitlines()]
    train_tokenizer([*texts[::4], *more_texts], TokenizerSpec(kind, vocab_size), kind).save(folder)
    return folder


def assert_same_loss(model, settings, tmp_path, ranks=1, tolerance=1e-5, vocab_size=None):
    """Checks that a run's first loss is `model`'s on the same sequences, and returns those."""
    settings = [*PLAIN_MLM, "train.global_batch=4", "train.validate_every=0", f"run.dir={tmp_path}/run", *settings]
    sequences = sequences_of(prepared(*settings), 1)
    command("train", "tiny", *settings, ranks=ranks, timeout=900).check()
    with torch.no_grad():
        logits = torch.cat([model(torch.tensor([s["input_ids"]])).logits[0, :, :vocab_size] for s in sequences])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor([i for s in sequences for i in s["labels"]]))
    loss = json.loads((tmp_path / "run/metrics.jsonl").read_text())["loss"]
    print(f"loss {loss:.6f}, {abs(loss - expected.item()):.1e} from transformers'")
    assert loss == pytest.approx(expected.item(), abs=tolerance)
    return sequences


def slow(*values):
    """A parametrized test's case that only the slow suite runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def combinations(first, second):
    """Every pair, for `parametrize`. Only enough of them to use each value of both lists are quick."""
    quick = {(i % len(first), i % len(second)) for i in range(max(len(first), len(second)))}
    return [(a, b) if (i, j) in quick else slow(a, b) for i, a in enumerate(first) for j, b in enumerate(second)]
