import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megabpdec.objectives.batch import NO_LABEL, Capacity
from megabpdec.objectives.preview import unpack_sequences
from tests.objectives.samples import (
    UNITS,
    VOCABULARY,
    as_samples,
    flattened,
    objective,
    sample_lengths,
    samples_of,
    vocabulary,
)


@pytest.mark.parametrize("unit", UNITS)
@given(
    lengths=sample_lengths,
    rate=st.sampled_from([0, 0.15, 0.5, 1]),
    hide=st.sampled_from(["targets", "mask", "none"]),
    unmask=st.lists(st.sampled_from([0, 0.3, 0.7, 1]), max_size=3),
    pad=st.sampled_from([0, 1, VOCABULARY - 1]),
    seed=st.integers(0, 2**63 - 1),
)
def test_a_batch_holds_its_samples_and_nothing_else(unit, lengths, rate, hide, unmask, pad, seed):
    samples, special = samples_of(lengths, 32), list(vocabulary(pad).special_ids)
    mask = objective(seed, pad, {"layers": len(unmask), "unmask": unmask}, rate=rate, hide=hide, unit=unit)
    batch = mask(samples, Capacity(4, multiple=8))
    seen, text = flattened(batch), samples.ids[samples.positions >= 0]
    is_target = seen.labels != NO_LABEL

    assert [len(sequence["labels"]) for sequence in unpack_sequences(batch)] == [
        n for sample in lengths for n in sample
    ]
    assert np.array_equal(np.where(is_target, seen.labels, seen.input_ids), text)
    assert not np.isin(seen.labels, special).any()
    assert not np.isin(seen.input_ids[is_target & (seen.input_ids != 4)], special).any()
    excess = is_target.sum() - rate * (~np.isin(text, special)).sum()
    may_fall_short = unit in ("word", "ngram") and rate < 1  # by a word that doesn't fit
    assert -len(lengths) * (8 if may_fall_short else 1) < excess < len(lengths)
    counts = [batch.counts[name] for name in ("tokens", "inputs", "targets", "targets/mlm", "masks")]
    assert counts == [len(text), len(text), is_target.sum(), is_target.sum(), (seen.input_ids == 4).sum()]

    hidden = {"targets": is_target, "mask": seen.input_ids == 4, "none": np.zeros_like(is_target)}[hide]
    levels = sorted(zip([0, *unmask], range(len(unmask) + 1), strict=True))
    for (share, level), (_, next_level) in zip(levels, [*levels[1:], levels[-1]], strict=True):
        assert (seen.visible[level] <= seen.visible[next_level]).all()
        assert share != 0 or np.array_equal(seen.visible[level], ~hidden)
        assert share != 1 or seen.visible[level].all()

    empty = mask(samples.take(slice(0)), Capacity(4, multiple=8))
    assert (batch.input_ids.shape, batch.labels.shape) == (empty.input_ids.shape, empty.labels.shape)
    assert batch.cu_seqlens[-1] == len(batch.input_ids) and batch.target_cu_seqlens[-1] == len(batch.labels)
    assert max(batch.cu_seqlens.diff().max(), batch.target_cu_seqlens.diff().max()) <= batch.max_seqlen
    assert not batch.key_limits[:, len(text) :].any() and not batch.target_key_limits[is_target.sum() :].any()


@given(unit=st.sampled_from(UNITS), lengths=sample_lengths, first_sample=st.integers(0, 2**50))
def test_a_sample_is_masked_alike_in_any_batch(unit, lengths, first_sample):
    samples, mask = samples_of(lengths, 32, first_sample), objective(rate=0.4, unit=unit)
    together = mask(samples, Capacity())
    apart = [mask(samples.take([sample]), Capacity()) for sample in range(len(lengths))]
    assert unpack_sequences(together) == [sequence for batch in apart for sequence in unpack_sequences(batch)]
    assert together.dropout_seeds.tolist() == [seed for batch in apart for seed in batch.dropout_seeds.tolist()]


def test_shares_over_a_million_tokens():
    samples = samples_of([[100, 28]] * 8000, 128)
    seen = flattened(objective()(samples, Capacity()))
    is_target = seen.labels != NO_LABEL
    is_ordinary = ~np.isin(samples.ids, list(vocabulary().special_ids))
    inputs, labels = seen.input_ids[is_target], seen.labels[is_target]
    assert is_target.sum() / is_ordinary.sum() == pytest.approx(0.15, abs=0.0005)
    assert (inputs == 4).mean() == pytest.approx(0.8, abs=0.004)
    assert (inputs == labels).mean() == pytest.approx(0.1, abs=0.004)
    assert seen.from_decoder[is_target].mean() == pytest.approx(0.8, abs=0.004)
    assert seen.visible[:, is_target].mean(1) == pytest.approx([0, 0.5, 1], abs=0.004)
    by_slot = is_target.reshape(-1, 128).sum(0) / is_ordinary.sum(0)
    assert by_slot == pytest.approx(0.15, abs=0.02)
    assert len(np.unique(inputs[(inputs != 4) & (inputs != labels)])) == VOCABULARY - 6
    draws = np.stack([inputs == 4, seen.from_decoder[is_target], seen.visible[1, is_target]])
    assert np.corrcoef(draws) == pytest.approx(np.eye(3), abs=0.015), "draws for different purposes are independent"


def test_the_mix_by_sequence_and_blended():
    samples = samples_of([[40, 40]] * 500, 80)

    def weights(mix_by):
        sequences = unpack_sequences(objective(decoder={"mix_by": mix_by})(samples, Capacity()))
        return [set(np.array(s["from_decoder"])[np.array(s["labels"]) != NO_LABEL]) for s in sequences]

    assert all(len(used) == 1 for used in weights("sequence"))
    assert np.mean([used.pop() for used in weights("sequence")]) == pytest.approx(0.8, abs=0.05)
    assert all(used == {0.8} for used in weights("blend"))


def test_masks_are_new_for_each_sample_and_seed():
    def targets(seed, sample):
        return tuple(flattened(objective(seed)(samples_of([[128]], 128, sample), Capacity())).labels)

    assert len({targets(0, 0), targets(0, 1), targets(1, 0), targets(1, 1), targets(0, 2**32)}) == 5


def test_an_id_outside_the_vocabulary_is_refused():
    for stray in (-1, VOCABULARY):
        with pytest.raises(ValueError, match="outside the vocabulary"):
            objective()(as_samples([[10, stray]]), Capacity())


def test_token_masking_stays_as_it_is_for_runs_that_resume():
    positions = samples_of([[300], [1, 2, 200], [64] * 4], 300).positions
    samples, digest = as_samples(np.arange(900).reshape(3, 300) * 37 % VOCABULARY, positions, 2**40), hashlib.sha256()
    for hide, mix_by in [("targets", "token"), ("mask", "sequence"), ("none", "blend")]:
        batch = objective(7, decoder={"mix_by": mix_by}, hide=hide)(samples, Capacity(4, 8))
        digest.update(repr([value.tolist() for value in vars(batch).values() if torch.is_tensor(value)]).encode())
    assert digest.hexdigest()[:16] == "ebd1ec8e6b6976a3"


def test_every_tensor_is_moved_and_pinned(monkeypatch):
    batch = objective()(samples_of([[8]], 8), Capacity())
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))  # pinning needs a GPU
    for changed in (batch.to(torch.device("meta")), batch.pin_memory()):
        assert [value.is_meta for value in vars(changed).values() if torch.is_tensor(value)] == [True] * 12
