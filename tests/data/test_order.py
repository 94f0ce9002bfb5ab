"""Over any sequence of phases, each dataset's text is read once in every epoch, whatever the lengths and blends."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megabpdec.config import load_config
from megabpdec.config.phases import phases_of
from megabpdec.data import order
from megabpdec.data.blend import build_training_dataset
from megabpdec.data.order import Position
from megabpdec.training.budget import lay_out
from tests.data.test_packing import write_by_hand

FIRST_ID, SIZES = 10, {"a": 300, "b": 120}  # every token occurs once, so it tells where it is from
PHASE = st.fixed_dictionaries(
    {
        "data.seq_len": st.sampled_from([6, 9, 20]),
        "data.format": st.sampled_from(["full-sentences", "doc-sentences"]),
        "data.train": st.sampled_from(["a", "b", "a b", "1 b 2 a"]),
        "train.steps": st.integers(1, 25),
        "train.global_batch": st.integers(1, 4),
    }
)
SPLIT = st.sampled_from(["null", "4,1"])


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, tokenizer):
    folder, first, draw = tmp_path_factory.mktemp("order"), FIRST_ID, np.random.default_rng(0)
    for name, size in SIZES.items():
        sentences = np.split(np.arange(first, first + size), np.sort(draw.choice(range(1, size), size // 5, False)))
        write_by_hand(folder / name, [sentences[index : index + 3] for index in range(0, len(sentences), 3)])
        first += size
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "MIN_PART_SAMPLES", 5)
        patch.chdir(folder)
        yield tokenizer


def laid_out(tokenizer, phases, split, begun=(), done=0):
    settings = [
        f"phases.p{index}.{name}={value}" for index, phase in enumerate(phases) for name, value in phase.items()
    ]
    configs = phases_of(load_config("tiny", [*settings, f"data.split={split}"]))
    datasets = [build_training_dataset(each.config.data, tokenizer, 1) for each in configs]
    return lay_out(configs, datasets, Position(), 0, begun, done)


def tokens_by_step(timeline, datasets):
    ids = (
        data.read(phase.samples(step)).ids
        for phase, data in zip(timeline.phases, datasets, strict=True)
        for step in phase.steps
    )
    return [each[each >= FIRST_ID].tolist() for each in ids]


def epochs_of(tokenizer, steps, split):
    """For each dataset: its training tokens, and those read, in pieces of one epoch."""
    for name in SIZES:
        _, [data] = laid_out(tokenizer, [{"data.train": name, "train.steps": 1}], split)
        ids = data.read(range(data.size)).ids
        own = set(ids[ids >= FIRST_ID].tolist())
        read = [token for step in steps for token in step if token in own]
        yield own, [read[start : start + len(own)] for start in range(0, len(read), len(own))]


@given(phases=st.lists(PHASE, min_size=2, max_size=4), split=SPLIT)
def test_no_text_is_repeated_or_skipped_at_a_border(corpus, phases, split):
    steps, total = tokens_by_step(*laid_out(corpus, phases, split)), 0
    for own, epochs in epochs_of(corpus, steps, split):
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs) and all(
            set(epoch) == own for epoch in epochs[:-1]
        )
        total += sum(map(len, epochs))
    assert total == sum(map(len, steps))  # so nothing that is held out was read


@given(phases=st.lists(PHASE, min_size=2, max_size=3), split=SPLIT, more=st.integers(-10, 20), data=st.data())
def test_a_budget_that_changes_on_the_way_leaves_the_past_as_it_was(corpus, phases, split, more, data):
    timeline, datasets = laid_out(corpus, phases, split)
    done = data.draw(st.integers(1, timeline.last_step))
    index, before = timeline.phase_at(done), tokens_by_step(timeline, datasets)
    begun = [
        SimpleNamespace(steps=len(phase.steps), batch_sizes=phase.batch, cuts=each.cuts)
        for phase, each in zip(timeline.phases[: index + 1], datasets, strict=False)
    ]
    assert tokens_by_step(*laid_out(corpus, phases, split, begun, done)) == before

    phases[index]["train.steps"] = max(1, phases[index]["train.steps"] + more)
    timeline, datasets = laid_out(corpus, phases, split, begun, done)
    after = tokens_by_step(timeline, datasets)
    assert after[:done] == before[: min(done, len(after))]
    if more >= 0:  # a shortened phase may leave a shuffle unfinished
        for own, epochs in epochs_of(corpus, after, split):
            assert all(len(set(epoch)) == len(epoch) for epoch in epochs) and all(
                set(epoch) == own for epoch in epochs[:-1]
            )


def test_a_cut_epoch_is_shuffled_and_taken_from_all_over_the_dataset(corpus):
    short = {"data.train": "a", "data.seq_len": 6, "train.steps": 45, "train.global_batch": 1}
    steps = tokens_by_step(*laid_out(corpus, [short, {"data.seq_len": 20, "train.steps": 1}], "null"))[:45]
    thirds = Counter(3 * (step[0] - FIRST_ID) // SIZES["a"] for step in steps)
    assert min(thirds[third] for third in range(3)) >= 10
    assert abs(np.corrcoef(range(45), [step[0] for step in steps])[0, 1]) < 0.4
