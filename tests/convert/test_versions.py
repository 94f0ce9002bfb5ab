"""Every kind of folder that we write, in transformers 4.57 and 5."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoModel, AutoModelForPreTraining, AutoModelForTextEncoding

from megabpdec.convert.export import export, import_model
from megabpdec.convert.hf.model import write_generative
from megabpdec.convert.sources import open_model
from megabpdec.model.init import random_weights
from megabpdec.preprocess.tokenizer_training import TokenizerSpec, train_tokenizer
from tests.convert.helpers import DEBERTA_V3, ODD_SETTINGS, hf_model, odd_t5
from tests.transformers4 import run_in_transformers4

pytestmark = pytest.mark.slow  # importing transformers 4 takes over ten seconds

TEXT = "Café Éclair, the Value of 東京 isn't . set"
RECIPES = {
    "cased": TokenizerSpec("wordpiece", 200, sentinels=2),
    "lower": TokenizerSpec("wordpiece", 200, lowercase=True),
    "unaccented": TokenizerSpec("wordpiece", 200, strip_accents=True),
    "bpe": TokenizerSpec("bpe", 400, sentinels=2),
    "spaced": TokenizerSpec("bpe", 400),
    "sentencepiece": TokenizerSpec("sentencepiece", 200),
}
TOKENIZER_CLASSES = dict.fromkeys(["cased", "lower", "unaccented", "joined"], "Bert") | {
    "bpe": "Roberta",
    "spaced": "Roberta",
}
UNTIED = {"tie_word_embeddings": False}
WINDOWED = {"local_attention": 6, "global_attn_every_n_layers": 2, "global_rope_theta": 50.0, "local_rope_theta": 50.0}
MODELS = {  # a name up to its underscore is the model type
    "bert": {"hidden_act": "gelu_new"},
    "bert_untied": UNTIED,
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {},
    "camembert": UNTIED,
    "megatron-bert": {},
    "albert": UNTIED | {"embedding_size": 12},
    "distilbert": {"hidden_dim": 40, "sinusoidal_pos_embds": True},
    "modernbert": WINDOWED,
    "modernbert_thetas": WINDOWED | {"local_rope_theta": 9.0},
    "modernbert_local-first": WINDOWED | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]},
    "electra": {"embedding_size": 12},
    "deberta-v2": ODD_SETTINGS["deberta-v2"],
    "deberta-v2_untied": UNTIED | DEBERTA_V3 | {"share_att_key": False},
    "mpnet": UNTIED,
}
CAUSAL = [name for name in MODELS if not name.startswith(("albert", "distilbert", "deberta", "mpnet"))]
OTHER_CLASSES = {
    "bare": partial(hf_model, "bert", AutoModel),
    "discriminator": partial(hf_model, "electra", AutoModelForPreTraining),
    "t5-1.0": partial(odd_t5, "1.0"),
    "t5-1.1": partial(odd_t5, "1.1"),
    "t5-encoder": partial(odd_t5, "1.1", AutoModelForTextEncoding),
}
ONLY_VERSION_5 = ["modernbert_local-first", "modernbert_thetas-causal"]
WRITTEN = [*RECIPES, "joined", *MODELS, *OTHER_CLASSES, *(f"{name}-causal" for name in CAUSAL)]
WRITTEN += ["seq2seq", "run", "checkpoint"]
FOLDERS = [name for name in WRITTEN if name not in ONLY_VERSION_5]

SCRIPT = f"""
import json, pathlib, sys, torch, transformers

@torch.no_grad()
def look(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer({TEXT!r}, f"a {{tokenizer.mask_token}} <extra_id_1>.")
    seen = dict(inputs, text=tokenizer.decode(inputs.input_ids), special=sorted(tokenizer.all_special_ids))
    seen |= dict(limit=tokenizer.model_max_length, roles=[tokenizer.bos_token, tokenizer.eos_token])
    seen["ids"] = tokenizer({TEXT!r}).input_ids
    if prefix := {TOKENIZER_CLASSES!r}.get(folder.name):
        classes = [getattr(transformers, prefix + ending) for ending in ("Tokenizer", "TokenizerFast")]
        seen["class_ids"] = [kind.from_pretrained(folder)({TEXT!r}).input_ids for kind in classes]
    if (folder / "config.json").exists():
        kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
        model, loading = kind.from_pretrained(folder, output_loading_info=True)
        batch = tokenizer([{TEXT!r}, "a"], padding=True, truncation=True, return_tensors="pt")
        written = dict(decoder_input_ids=batch.input_ids) if model.config.is_encoder_decoder else dict()
        seen["outputs"] = model(**batch, **written)[0][batch.attention_mask.bool()][..., :24].tolist()
        if folder.name.startswith("t5-1"):
            seen["generated"] = model.generate(**batch, max_new_tokens=4).tolist()
        seen["missing"] = sorted(loading["missing_keys"])
    return seen

def look_or_fail(folder):
    try:
        return look(folder)
    except TypeError:
        assert folder.name in {ONLY_VERSION_5!r}
        return None

def look_at_all(root):
    return dict((name, look_or_fail(pathlib.Path(root, name))) for name in {WRITTEN!r})
"""


@pytest.fixture(scope="module")
def seen(manual, trainings, tmp_path_factory):
    """For each folder, what versions 4 and 5 make of it, and the ids that we give TEXT."""
    root, sources, ours = tmp_path_factory.mktemp("written"), tmp_path_factory.mktemp("sources"), {}
    passages = [json.loads(line)["text"] for line in (manual / "text.jsonl").read_text().splitlines()[:60]]
    for name, recipe in (RECIPES | {"joined": RECIPES["cased"]}).items():
        tokenizer = train_tokenizer([*passages, *[TEXT] * 20], recipe, name)
        if name == "spaced":
            tokenizer.backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        if name == "joined":
            tokenizer.backend.normalizer = normalizers.BertNormalizer(handle_chinese_chars=False, lowercase=False)
        tokenizer.save(root / name)
        ours[name] = tokenizer.backend.encode(TEXT).ids

    masked_lms = {name: partial(hf_model, name.partition("_")[0], **settings) for name, settings in MODELS.items()}
    for name, build in (masked_lms | OTHER_CLASSES).items():
        build().save_pretrained(sources / name)
        import_model(str(sources / name), root / name, tokenizer=str(root / ("bpe" if name == "mpnet" else "cased")))
    for name in CAUSAL:
        write_generative(open_model(str(root / name)), root / f"{name}-causal", "CausalLM", torch.float32)
    model = open_model(str(root / "bert_untied"))
    both = replace(model.architecture, decoder_kind="cross", decoder_layers=2)
    model = replace(model, architecture=both, read=random_weights(both, 0))
    write_generative(model, root / "seq2seq", "Seq2SeqLM", torch.float32)
    export(trainings.once().folder, root / "run")
    (root / "checkpoint").symlink_to(trainings.once().folder / "checkpoints/step-00000010/tokenizer")

    scope = {}
    exec(SCRIPT, scope)
    four = json.loads(run_in_transformers4(f"{SCRIPT}\nprint(json.dumps(look_at_all(sys.argv[1])))", root))
    return four, scope["look_at_all"](root), ours


@pytest.mark.parametrize("name", FOLDERS)
def test_both_versions_give_the_same_results(seen, name):
    four, five = (dict(version[name]) for version in seen[:2])
    torch.testing.assert_close(four.pop("outputs", []), five.pop("outputs", []), rtol=0, atol=1e-4)
    assert four == five and not five.get("missing")


@pytest.mark.parametrize("name", ONLY_VERSION_5)
def test_version_4_fails_on_what_it_cannot_express(seen, name):
    assert seen[0][name] is None and seen[1][name]["outputs"]


@pytest.mark.parametrize("name", TOKENIZER_CLASSES)
def test_the_classes_of_bert_and_roberta_give_our_ids_too(seen, name):
    four, five, ours = seen
    assert [four[name]["ids"], *four[name]["class_ids"], *five[name]["class_ids"]] == [ours[name]] * 5


def test_sentinels_are_special_and_a_generator_names_its_end(seen):
    _, five, _ = seen
    assert five["cased"]["special"] == [0, 1, 2, 3, 4, 198, 199]
    assert five["bert-causal"]["roles"] == ["[CLS]", "[SEP]"]


@pytest.mark.parametrize("name", ["run", "checkpoint"])
def test_the_limit_is_the_trained_length(seen, name):
    assert seen[0][name]["limit"] == seen[1][name]["limit"] == 33
