"""What holds for every objective, alone or mixed: sizes, shares and refusals."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from megabpdec.config import Config, load_config, preset_names
from megabpdec.config.schema import SETTINGS_OF_KIND
from megabpdec.data.blend import build_training_dataset
from megabpdec.errors import UserError
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.builder import Objective
from megabpdec.objectives.preview import unpack_sequences
from megabpdec.objectives.registry import OBJECTIVES, ObjectiveSpec
from tests.data.test_packing import write_by_hand
from tests.objectives.cases import prepared
from tests.objectives.samples import vocabulary

documents = st.lists(
    st.lists(st.lists(st.integers(10, 140), min_size=1, max_size=30), min_size=1, max_size=3), min_size=1
)
components = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["mlm", "permutation", "causal", "prefix", "span", "span", "cm3"]),
        "rate": st.sampled_from([0, 0.05, 0.15, 0.5, 1]),
        "mean_span": st.sampled_from([1, 3, 64]),
        "direction": st.sampled_from(["forward", "both"]),
        "suffix": st.sampled_from([0.01, 0.5, 1]),
        "most_spans": st.just(2),
    }
)


@given(
    documents=documents,
    mixture=st.lists(components, min_size=1, max_size=2),
    length=st.integers(24, 48),
    form=st.sampled_from(["full-sentences", "doc-sentences"]),
    wants_cross=st.booleans(),
)
@example(  # the first token is then in the query stream, and the padding's keys point at it
    documents=[[list(range(10, 140))]],
    mixture=[{"kind": "permutation", "rate": 1}],
    length=25,
    form="full-sentences",
    wants_cross=False,
)
def test_any_samples_fit_their_fixed_size_and_are_alike_in_any_batch(documents, mixture, length, form, wants_cross):
    is_cross = wants_cross and all(component["kind"] in ("span", "prefix") for component in mixture)
    with tempfile.TemporaryDirectory() as folder:
        write_by_hand(Path(folder, "data"), documents)
        config = Config(
            data={"train": f"{folder}/data", "seq_len": length, "format": form},
            objective={"mixture": {f"m{index}": component for index, component in enumerate(mixture)}},
            decoder={"kind": "cross" if is_cross else "bpdec"},
        )
        spec, tokenizer = ObjectiveSpec.of(config), vocabulary(sentinels=True)
        blend = build_training_dataset(config.data, tokenizer, 0, spec.packing())
        samples, objective = blend.read(np.arange(blend.size)), Objective(spec, tokenizer, 0, 256, total_steps=1)

    def shapes(batch):
        """Of all tensors but those with an entry for each sequence."""
        rest = replace(batch, cu_seqlens=None, target_cu_seqlens=None, key_cu_seqlens=None)
        return {name: value.shape for name, value in vars(rest).items() if torch.is_tensor(value)}

    apart = [objective(samples.take([sample]), Capacity(1, 4)) for sample in range(blend.size)]
    assert all(shapes(batch) == shapes(objective(samples.take(slice(0)), Capacity(1, 4))) for batch in apart)
    sequences = [sequence for batch in apart for sequence in unpack_sequences(batch)]
    assert sorted(map(repr, sequences)) == sorted(map(repr, unpack_sequences(objective(samples, Capacity()))))
    assert max(len(ids) for s in sequences for ids in (s["input_ids"], s.get("decoder_labels", []))) <= length
    assert np.isin(samples.ids, range(10, 141)).sum() == sum(len(sentence) for each in documents for sentence in each)


def test_each_step_holds_the_shares_whatever_the_blend(gapped):
    data = gapped.settings[-1].partition("=")[2]
    run = prepared(
        gapped, f"data.train=[1,{data},1,{data}] data.format=full-sentences objective.mixture={{mlm:\t3,causal}}"
    )
    is_causal = np.array([[
        run.objective(run.train_data.read(np.array([sample])), Capacity()).counts["targets/causal"] > 0
        for sample in run.samples(step)
    ] for step in range(1, 201)])  # fmt: skip
    assert set(is_causal.sum(1)) == {2}
    assert is_causal.mean(0) == pytest.approx([0.25] * 8, abs=0.1)


def test_a_component_too_rare_for_every_step_keeps_its_share_of_the_loss(gapped):
    run, weights = prepared(gapped, "objective.mixture={mlm:\t99,causal}"), []
    for step in range(1, 101):
        batch = run.objective(run.train_data.read(np.array(run.samples(step))), Capacity())
        weights.append(batch.terms.factors(batch.counts)["causal"] * batch.counts["targets/causal"])
    assert np.mean(weights) == pytest.approx(0.01)


def test_components_inherit_settings_and_survive_being_saved():
    config = load_config("tiny", ["objective.unit=word", "objective.mixture={mlm: 3, xl: {kind: permutation}}"])
    components = Config.model_validate(config.model_dump(mode="json")).objective.components
    assert [(m.kind, m.share, m.unit, m.rate) for m in components.values()] == [
        ("mlm", 3, "word", 0.15),
        ("permutation", 1, "word", 1 / 6),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("objective.kind=span data.seq_len=512 model.max_positions=512", "needs 23 sentinel.*has 12.*--sentinels 100"),
        ("objective.kind=cm3 data.seq_len=18", "under 2 tokens of text.*Raise data.seq_len"),
        ("objective.kind=span data.seq_len=6", "Raise data.seq_len"),
        ("data.format=segment-pair data.seq_len=4", "Raise data.seq_len"),
        ("objective.pair=nsp", "Set data.format=segment-pair"),
        ("objective.kind=causal data.format=segment-pair", "is for objective.kind=mlm"),
        ("decoder.kind=cross", "Set objective.kind=span or prefix"),
        ("decoder.kind=emd decoder.mix=0.8", "Remove decoder.mix"),
        ("objective.kind=casual", "choose mlm, rtd, permutation, causal"),
        ("objective.mixture={one:\t1}", "`one` needs a `kind`"),
        ("objective.mixture={mlm:\t{rat:\t1}}", "objective.mixture.mlm.rat can't be"),
        ("objective.mixture={mlm:\t0}", "objective.mixture.mlm.share can't be"),
        ("objective.kind=span objective.mixture={mlm,causal}", "objective.mixture=null"),
        ("objective.mode_token=the", "must be a spare special token"),
    ],
)
def test_refusals(gapped, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(gapped, settings)


def test_a_tokenizer_without_sentinels_is_refused(trainings):
    with pytest.raises(UserError, match=r"has 0 for it.*--sentinels 100` and preprocess the text again\."):
        prepared(trainings, "objective.kind=span")


def test_a_setting_that_nothing_reads_is_pointed_out(gapped, caplog):
    prepared(gapped, "objective.rate=0.3 objective.mixture={mlm,causal}")
    assert "no effect" not in caplog.text
    prepared(gapped, "objective.rate=0.3 objective.kind=causal")
    assert "objective.rate has no effect" in caplog.text
    prepared(gapped, 'objective.rate=0.4 objective.mixture={"mlm":{"rate":0.15}}')
    assert "each component of objective.mixture has its own" in caplog.text


@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_has_the_sentinels_that_it_asks_for(preset):
    config = load_config(preset)
    spec = ObjectiveSpec.of(config)
    assert Objective.for_validation(spec, vocabulary(sentinels=True)).terms.objectives


def test_the_schema_and_the_registry_list_the_same_objectives():
    assert set(SETTINGS_OF_KIND) == set(OBJECTIVES)
