"""The class that each objective is exported as. Its losses must equal the dense float64 reference's."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from megabpdec.convert.export import export
from megabpdec.objectives.batch import NO_LABEL
from megabpdec.training.preview import sequences_of
from tests.convert.helpers import write_run
from tests.model.dense import DESIGNS, Dense
from tests.objectives.cases import CASES, PLAIN, words

SHORT = "train.steps=2 optimizer.lr=0.05 train.validate_every=0"


def exported(gapped, tmp_path, settings, design=None, **options):
    """The export's facts, one of the run's sequences, and that sequence's losses in the dense reference."""
    written = write_run(tmp_path / "run", gapped.settings, words(settings))
    run, facts = written.run, export(written.folder, tmp_path / "model", **options)
    weights = {name: weight.double() for name, weight in written.weights.items()}
    dense = Dense(run.architecture, run.tokenizer, weights, design)
    sequence = sequences_of(run, 1)[0]
    return facts, sequence, dense.losses(sequence, *run.config.objective.components.values())


def loaded(tmp_path, task):
    model, report = getattr(transformers, f"AutoModelFor{task}").from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def summed(logits, labels):
    return F.cross_entropy(logits[0], torch.tensor(labels), reduction="sum").item()


def assert_generates_greedily(model, tmp_path):
    prompt = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")("the value of", return_tensors="pt")
    generated = model.generate(**prompt, max_new_tokens=5, do_sample=False)
    given = 1 if model.config.is_encoder_decoder else prompt.input_ids.shape[1]
    inputs = {**prompt, "decoder_input_ids": generated} if model.config.is_encoder_decoder else {"input_ids": generated}
    assert generated.shape[1] > given and torch.equal(
        model(**inputs).logits.argmax(-1)[0, given - 1 : -1], generated[0, given:]
    )
    assert (prompt.input_ids[0, -1] == model.config.eos_token_id) == model.config.is_encoder_decoder


@pytest.mark.parametrize(
    ("case", "family", "design"),
    [
        ("causal", "bert", None),
        ("cm3", "megatron", None),
        (
            "causal",
            "modern model.window=7 model.local_rope_theta=9",
            DESIGNS["modern"]._replace(local_theta=9, radii=(None, 3)),
        ),
    ],
)
def test_a_causal_model_generates(gapped, tmp_path, case, family, design):
    facts, sequence, (loss, _) = exported(gapped, tmp_path, f"{CASES[case]} model.family={family}", design)
    assert export(tmp_path / "run", tmp_path / "half", dtype="bf16")["largest_logit_difference"] > 1e-3
    model = loaded(tmp_path, "CausalLM")
    assert facts["class"] == type(model).__name__ and facts["largest_logit_difference"] < 1e-4
    assert summed(model(torch.tensor([sequence["input_ids"]])).logits, sequence["labels"]) == pytest.approx(
        loss.item(), rel=1e-5
    )
    assert_generates_greedily(model, tmp_path)


@pytest.mark.filterwarnings("ignore:Version v4.12.0")
@pytest.mark.parametrize("model_type", ["bert", "camembert model.tie_embeddings=false"])
def test_an_encoder_decoder_generates(gapped, tmp_path, model_type):
    facts, sequence, (loss, _) = exported(gapped, tmp_path, f"{CASES['cross']} model.export_as={model_type}")
    model, labels = loaded(tmp_path, "Seq2SeqLM"), sequence["decoder_labels"]
    assert facts["class"] == "EncoderDecoderModel" and facts["largest_logit_difference"] < 1e-4
    logits = model(torch.tensor([sequence["input_ids"]]), labels=torch.tensor([labels])).logits
    assert summed(logits, labels) == pytest.approx(loss.item(), rel=1e-5)
    assert_generates_greedily(model, tmp_path)


@pytest.mark.parametrize(("case", "family"), [("nsp", "bert"), ("sop", "megatron"), ("sop", "albert")])
def test_a_pair_head_is_exported(gapped, tmp_path, case, family):
    facts, sequence, losses = exported(gapped, tmp_path, f"{CASES[case]} {PLAIN} model.family={family}")
    model = loaded(tmp_path, "PreTraining")
    assert facts["class"] == type(model).__name__ and "note" not in facts and sequence["pair_label"] != NO_LABEL
    out = model(**{name: torch.tensor([sequence[name]]) for name in ("input_ids", "token_type_ids")})
    found = (
        summed(out.prediction_logits, sequence["labels"]),
        summed(out[1], sequence["pair_label"]),
    )
    assert found == pytest.approx([loss.item() for loss in losses], rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "option", "note"),
    [
        (f"{CASES['cross']} model.family=modern", "with_decoder", "objective was span"),
        (f"{CASES['causal']} model.family=eurobert", "as_encoder", "bidirectional attention"),
        (CASES["causal"], "as_encoder", "bidirectional attention"),
        (f"{CASES['nsp']} {CASES['emd']} model.family=modern", "with_decoder", "no NSP classifier"),
    ],
    ids=["cross", "no-causal-class", "causal", "emd-nsp"],
)
def test_the_rest_exports_its_encoder_and_says_so(gapped, tmp_path, settings, option, note):
    facts, *_ = exported(gapped, tmp_path, settings, **{option: True})
    assert facts["class"] == type(loaded(tmp_path, "MaskedLM")).__name__
    assert note in facts["note"] and note in (tmp_path / "model/README.md").read_text()
    assert (tmp_path / "model/decoder.safetensors").exists() == (option == "with_decoder")


def test_debertas_decoder_is_only_its_position_embeddings(gapped, tmp_path):
    written = write_run(tmp_path / "run", gapped.settings, words(CASES["emd"]))
    export(written.folder, tmp_path / "model", with_decoder=True)
    expected = {"position_embeddings.weight": written.weights["encoder.1.decoder_positions.weight"]}
    torch.testing.assert_close(load_file(tmp_path / "model/decoder.safetensors"), expected, rtol=0, atol=0)


def test_berts_second_phase_goes_on_with_the_pair_head(gapped):
    settings = words(f"{CASES['nsp']} {PLAIN} {SHORT} objective.static_copies=10")
    first = gapped.run([*settings, "data.seq_len=40"])
    second = gapped.run([*settings, f"model.init_from={first.folder}", "model.init_with=optimizer", "optimizer.lr=0"])
    torch.testing.assert_close(second.tensors(), first.tensors(), rtol=0, atol=0)
    assert "pair.classifier.weight" in second.tensors("exp_avg")


@pytest.mark.slow
def test_debertas_positions_grow_with_a_later_phase(gapped):
    settings = words(f"{CASES['emd']} {SHORT} model.family=modern")
    first = gapped.run(settings)
    longer = ["model.max_positions=null", "data.seq_len=64", "model.init_with=decoder,optimizer", "optimizer.lr=0"]
    second = gapped.run([*settings, f"model.init_from={first.folder}", *longer])
    before, after = (run.tensors()["encoder.1.decoder_positions.weight"] for run in (first, second))
    assert torch.equal(after, torch.cat([before, before[:24]]))
