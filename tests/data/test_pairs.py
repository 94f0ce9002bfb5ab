"""Pairs against BERT's and ALBERT's definitions. A token's id is its place in the text, which tells all about it."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megabpdec.config.schema import DataConfig
from megabpdec.data.blend import build_training_dataset
from megabpdec.data.packing import PackingSpec
from megabpdec.errors import UserError
from tests.data.test_packing import write_by_hand
from tests.objectives.cases import CASES, prepared

CLS, SEP, FIRST = 2, 3, 10
TOKENIZER = SimpleNamespace(
    vocab_size=1 << 30, custom_tokens=[], cls_id=CLS, id_of={"pad_token": 0, "sep_token": SEP}.get
)


class Text:
    """`documents` has each one's sentence lengths."""

    def __init__(self, folder, documents):
        places, self.prefix = iter(range(FIRST, 1 << 30)), Path(folder, "data")
        ids = [[[next(places) for _ in range(length)] for length in lengths] for lengths in documents]
        write_by_hand(self.prefix, ids, "<i4", code=4)
        self.sentences = {sentence[0]: sentence for document in ids for sentence in document if sentence}
        self.document_of = {i: number for number, document in enumerate(ids) for part in document for i in part}

    def blend(self, task, copies=0, **settings):
        config = DataConfig(train=str(self.prefix), **{"format": "segment-pair"} | settings)
        return build_training_dataset(config, TOKENIZER, 0, PackingSpec(pair=task, static_copies=copies))


def pairs_in(samples):
    for ids, positions, labels in zip(samples.ids, samples.positions, samples.pair_labels, strict=True):
        sequences = np.split(ids[positions >= 0], np.flatnonzero(positions == 0))[1:]
        for sequence, label in zip(sequences, labels, strict=False):
            assert sequence[0] == CLS and sequence[-1] == SEP
            cut = sequence.tolist().index(SEP)
            yield sequence[1:cut].tolist(), sequence[cut + 1 : -1].tolist(), int(label)


def one_epoch(blend, epoch=0):
    return blend.read(np.arange(blend.size) + epoch * blend.size)


@pytest.fixture(scope="module")
def million(tmp_path_factory):
    generator = np.random.default_rng(0)
    documents = [generator.integers(5, 36, generator.integers(10, 91)) for _ in range(1000)]
    return Text(tmp_path_factory.mktemp("pairs"), documents)


@pytest.mark.parametrize(
    ("task", "form"),
    [
        ("nsp", "segment-pair"),
        ("sop", "segment-pair"),
        pytest.param("nsp", "sentence-pair", marks=pytest.mark.slow),
        pytest.param("sop", "sentence-pair", marks=pytest.mark.slow),
    ],
)
def test_labels_over_a_million_tokens(million, task, form):
    samples, kinds = one_epoch(million.blend(task, format=form, seq_len=256)), []
    for a, b, label in pairs_in(samples):
        assert all(part == list(range(part[0], part[-1] + 1)) for part in (a, b))
        assert len({million.document_of[i] for i in a}) == len({million.document_of[i] for i in b}) == 1
        is_foreign = million.document_of[a[0]] != million.document_of[b[0]]
        kinds.append("foreign" if is_foreign else "in order" if a[0] < b[0] else "swapped")
        assert label == (kinds[-1] != "in order")
        assert is_foreign or min(abs(b[0] - a[-1]), abs(a[0] - b[-1])) < 36, "only shortening parts them"
        assert form == "segment-pair" or not million.sentences.keys() & {*a[1:], *b[1:]}
    share = {kind: kinds.count(kind) / len(kinds) for kind in ("in order", "swapped", "foreign")}
    assert 0.46 < share["in order"] < 0.505, "a lone sentence always gets a foreign partner"
    assert share["swapped"] == pytest.approx(share["in order"] if task == "sop" else 0, abs=0.025)
    assert (samples.positions >= 0).mean() > 0.85, "short pairs are packed"


def test_a_ends_at_a_uniform_inner_boundary_and_both_ends_are_shortened(tmp_path):
    text = Text(tmp_path, [[10] * 5] * 4000)
    pairs = list(pairs_in(one_epoch(text.blend("none", seq_len=53, short_share=0))))
    assert np.bincount([len(a) // 10 for a, _, _ in pairs]) / 4000 == pytest.approx([0, *[0.25] * 4], abs=0.025)
    assert all(a[-1] + 1 == b[0] and label == -100 for a, b, label in pairs)

    pairs = list(pairs_in(one_epoch(text.blend("none", seq_len=47, short_share=0))))
    assert {(len(a), len(b)) for a, b, _ in pairs} == {(10, 34), (20, 24), (24, 20), (34, 10)}
    assert np.mean([(a[0] - FIRST) % 50 for a, _, _ in pairs if len(a) == 34]) == pytest.approx(3, abs=0.15)


def test_some_documents_have_short_pairs(tmp_path):
    text = Text(tmp_path, [[4] * 21] * 2000)

    def share_of_short(short_share):
        pairs = pairs_in(one_epoch(text.blend("none", seq_len=31, short_share=short_share)))
        lengths = {}
        for a, b, _ in pairs:
            lengths.setdefault(text.document_of[a[0]], []).append(len(a + b))
        return np.mean([max(each) < 28 for each in lengths.values()])

    assert share_of_short(0) == 0
    assert share_of_short(0.1) == pytest.approx(0.1 * 23 / 27, abs=0.02)  # 23 target lengths in 2..28 give under 28


def test_static_copies_repeat_their_pairs(million):
    blend = million.blend("nsp", copies=2, seq_len=512)
    epochs = [sorted(pairs_in(one_epoch(blend, epoch))) for epoch in range(3)]
    assert epochs[0] == epochs[2] != epochs[1]


@given(
    documents=st.lists(st.lists(st.integers(0, 90), max_size=6), max_size=8),
    length=st.integers(5, 130),
    form=st.sampled_from(["segment-pair", "sentence-pair"]),
    task=st.sampled_from(["none", "nsp", "sop"]),
)
def test_any_text_gives_whole_samples(documents, length, form, task):
    documents = [*documents, [3] * (len(documents) + 3), [3]]
    with tempfile.TemporaryDirectory() as folder:
        text = Text(folder, documents)
        samples = one_epoch(text.blend(task, format=form, seq_len=length))
    assert np.array_equal(samples.ids == 0, samples.positions < 0)
    pairs = list(pairs_in(samples))
    assert all(a and (label != -100) == (bool(b) and task != "none") for a, b, label in pairs)
    seen = [token for a, b, _ in pairs for token in a + b]
    assert task != "none" or len(seen) == len(set(seen))


def test_token_types_change_after_the_first_separator(gapped):
    from megabpdec.training.preview import sequences_of

    run = prepared(gapped, CASES["nsp"])
    for sequence in sequences_of(run, 1):
        ids = sequence["input_ids"]
        first = ids.index(run.tokenizer.id_of("sep_token")) + 1
        assert sequence["token_type_ids"] == [0] * first + [1] * (len(ids) - first)


@pytest.mark.parametrize(
    ("documents", "message"), [([[9], [9], [9]], "again with --split-sentences"), ([[9, 9]], "has one document")]
)
def test_text_that_has_no_pairs_is_refused(tmp_path, documents, message):
    with pytest.raises(UserError, match=message):
        Text(tmp_path, documents).blend("nsp")
