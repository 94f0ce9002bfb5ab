"""Causal, prefix, span corruption and CM3 against their definitions, over a million tokens."""

import math
from itertools import pairwise

import numpy as np
import pytest

from megabpdec.objectives.batch import NO_LABEL, Capacity
from megabpdec.objectives.preview import unpack_sequences
from tests.objectives.samples import CLS, SENTINELS, SEP, as_samples, objective, vocabulary

CROSS = {"kind": "cross"}
FIRST_SENTINEL = min(SENTINELS)


def corrupted(length, tokens=1_000_000, width=None, **settings):
    """Each sample's text of `length` ordinary tokens, and what the objective makes of it."""
    texts = np.random.default_rng(0).integers(10, 140, (tokens // length, length))
    ids = np.pad(
        np.pad(texts, ((0, 0), (1, 1)), constant_values=(CLS, SEP)), ((0, 0), (0, (width or length + 2) - length - 2))
    )
    positions = np.indices(ids.shape, np.int32)[1]
    samples = as_samples(ids, np.where(positions < length + 2, positions, np.int32(-1)))
    batch = objective(tokenizer=vocabulary(sentinels=True), **settings)(samples, Capacity())
    return texts.tolist(), unpack_sequences(batch)


def spans_in(written):
    starts = [place for place, token in enumerate(written) if token >= FIRST_SENTINEL]
    return {written[start]: written[start + 1 : end] for start, end in pairwise([*starts, len(written)])}


def filled(source, spans):
    return [token for given in source for token in spans.get(given, [given])]


@pytest.mark.parametrize("direction", ["forward", "backward", "both"])
def test_causal(direction):
    (text,), sequences = corrupted(6, tokens=6, kind="causal", direction=direction)
    forward, backward = [*text, SEP, NO_LABEL], [NO_LABEL, CLS, *text]
    expected = {"forward": [forward], "backward": [backward], "both": [forward, backward]}[direction]
    assert [sequence["labels"] for sequence in sequences] == expected
    assert all(sequence["input_ids"] == [CLS, *text, SEP] for sequence in sequences)


@pytest.mark.parametrize(("suffix", "longest"), [pytest.param(1, 251, marks=pytest.mark.slow), (0.5, 126)])
def test_a_prefix_is_uniform(suffix, longest):
    texts, sequences = corrupted(250, kind="prefix", suffix=suffix)
    assert [sequence["input_ids"][1:-1] for sequence in sequences] == texts
    predicted = np.sort([252 - sequence["labels"].count(NO_LABEL) for sequence in sequences])
    assert set(predicted) == set(range(1, longest + 1))
    assert predicted / longest == pytest.approx(np.linspace(0, 1, len(texts)), abs=0.025)


def test_a_prefix_and_its_continuation_for_a_decoder():
    for text, sequence in zip(*corrupted(30, 3000, kind="prefix", decoder=CROSS), strict=True):
        assert sequence["input_ids"][:-1] + sequence["decoder_labels"] == [CLS, *text, SEP]
        assert sequence["input_ids"][-1] == SEP
        assert sequence["decoder_input_ids"] == [CLS, *sequence["decoder_labels"][:-1]]


def test_span_corruption_has_t5s_sizes_and_rebuilds_the_text():
    noise_lengths, kept_lengths = [], []
    for text, sequence in zip(*corrupted(568, kind="span", decoder=CROSS), strict=True):
        source, written = sequence["input_ids"], sequence["decoder_labels"]
        assert (len(source) - 1, len(written)) == (512, 114)  # T5 has no [CLS]
        spans = spans_in(written[:-1])
        assert list(spans) == SENTINELS[:28] and source[1] not in spans and source[-2] == SENTINELS[27]
        assert filled(source, spans) == [CLS, *text, SEP] and written[-1] == SEP
        noise_lengths += map(len, spans.values())
        kept_lengths += [len(kept) for kept in spans_in(source).values()][:-1]

    for lengths, total in ((noise_lengths, 85), (kept_lengths, 483)):  # of a part, when all cuts are equally likely
        expected = [math.comb(total - length - 1, 26) / math.comb(total - 1, 27) for length in range(1, 11)]
        assert np.bincount(lengths)[:11] / len(lengths) == pytest.approx([0, *expected], abs=0.006)


def test_in_a_single_stack_the_spans_follow_the_source():
    _, apart = corrupted(100, 5000, width=128, kind="span", decoder=CROSS)
    for one, two in zip(corrupted(100, 5000, width=128, kind="span")[1], apart, strict=True):
        assert one["input_ids"] == two["input_ids"] + two["decoder_labels"]
        assert [label for label in one["labels"] if label != NO_LABEL] == two["decoder_labels"]


@pytest.mark.parametrize("pad", [0, 1])
@pytest.mark.parametrize("rate", [0.15, 1])
def test_no_separator_is_in_a_span(pad, rate):
    text = [CLS, *range(10, 30), SEP, 30, SEP, *range(40, 47), SEP]
    corrupt = objective(tokenizer=vocabulary(pad, sentinels=True), kind="span", rate=rate, decoder=CROSS)
    for sequence in unpack_sequences(corrupt(as_samples([text] * 50), Capacity())):
        spans = spans_in(sequence["decoder_labels"][:-1])
        assert filled(sequence["input_ids"], spans) == text
        assert not {CLS, SEP, pad} & {token for span in spans.values() for token in span}


def test_cm3_moves_a_poisson_number_of_uniform_spans():
    counts, ends, end_of_span = [], [], SENTINELS[5]
    for text, sequence in zip(*corrupted(200, width=220, kind="cm3"), strict=True):
        ids = sequence["input_ids"]
        assert sequence["labels"] == [*ids[1:], NO_LABEL]
        source, spans = ids[: ids.index(SEP) + 1], spans_in(ids[ids.index(SEP) :])
        spans.pop(end_of_span, None)
        assert ids.count(end_of_span) == len(spans)
        assert filled(source, spans) == [CLS, *text, SEP]
        assert list(spans) == [token for token in source if token >= FIRST_SENTINEL] == SENTINELS[: len(spans)]
        counts.append(len(spans))
        if len(spans) == 1:
            first = source.index(SENTINELS[0])
            ends.append((first, first + len(spans[SENTINELS[0]])))

    generator, expected_counts, expected_ends = np.random.default_rng(0), [], []
    candidates = np.sort(generator.integers(1, 201, (40_000, 5, 2)))
    for drawn, spans in zip(generator.poisson(1, 40_000), candidates, strict=True):
        kept = []
        for first, last in spans[:drawn].tolist():
            kept += [(first, last + 1)] * all(last < start or end <= first for start, end in kept)
        expected_counts.append(len(kept))
        expected_ends += kept * (len(kept) == 1)
    assert np.bincount(counts)[:3] / len(counts) == pytest.approx(np.bincount(expected_counts)[:3] / 40_000, abs=0.02)
    assert np.mean(ends, 0) == pytest.approx(np.mean(expected_ends, 0), abs=3)
