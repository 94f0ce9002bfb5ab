"""Answers and tags are turned into targets, then into a perfect model's logits, and must be predicted unchanged."""

import re
from functools import cache

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from megabpdec.finetune import encoding
from megabpdec.finetune.encoding import InputBuilder
from megabpdec.finetune.settings import DataSettings, FinetuneSettings, load_settings
from megabpdec.finetune.tasks import TASKS
from megabpdec.finetune.tasks.base import TaskExample
from megabpdec.finetune.tasks.classification import ClassificationHead
from megabpdec.finetune.tasks.ner import NERHead, entities_in
from megabpdec.finetune.tasks.qa import Squad2Head, SquadHead
from megabpdec.finetune.tasks.squad import Answer
from megabpdec.objectives.batch import NO_LABEL

SQUAD2 = Squad2Head([], load_settings(["answer.max_len=400"], {}))
RELEASED = ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def answered(example, builder):
    outputs = []
    for sample in SQUAD2.samples([example], builder):
        assert len(sample.inputs.ids) <= builder.seq_len
        logits = np.zeros((len(sample.inputs.ids), 2))
        logits[sample.target, [0, 1]] = 10
        outputs.append((sample, logits))
    return SQUAD2.answer(SQUAD2.predict(example, outputs))


def tagged(head, example, builder):
    outputs = [
        (sample, np.eye(len(head.output_labels))[sample.target.clip(0)]) for sample in head.samples([example], builder)
    ]
    return head.predict(example, outputs)


def question(before, answer, after):
    return TaskExample("0", ("Which?", before + answer + after), [Answer(answer, len(before))])


AWKWARD = [
    ("", "Python", " is first."),
    ("It is  ", "after two", " spaces."),
    ("  It is ", "last", ""),
    ("A ", "Café Ångström", ", then."),
    ("A ", "nai\u0308ve cafe\u0301", " in parts."),
    ("Cafe\u0301 \ufb01ne 😀 ", "shifted", " text"),
    ("odd\u00a0\u2003", "white\n\tspace", "\u202f\r\nhere"),
    ("In (", "東京", ") today"),
]


@pytest.mark.parametrize("parts", AWKWARD, ids=ascii)
def test_an_awkward_answer_maps_back(builder, parts):
    assert answered(question(*parts), builder) == parts[1]


def test_an_answer_maps_back_from_every_place_in_the_windows(builder):
    for words in range(70):
        assert answered(question("the " * words, "class object", " is" * (70 - words)), builder) == "class object"


def test_no_answer_maps_back_even_from_an_empty_passage(builder):
    for passage in ("the class " * 50, "", "  "):
        assert answered(TaskExample("0", ("Which " * 100, passage), []), builder) == ""


def test_an_answer_is_in_the_passage_in_order_and_short_enough(builder):
    head, example = SquadHead([], load_settings(["answer.max_len=2"], {})), question("the ", "of", " is the in")
    [sample] = head.samples([example], builder)
    logits, at = np.zeros((len(sample.inputs.ids), 2)), sample.target[0]
    logits[:2] = logits[-1] = 50  # [CLS], the question and [SEP]
    logits[at, 0], logits[[at - 1, at, at + 3], 1] = 20, [9, 5, 9]
    assert head.predict(example, [(sample, logits)]).text == "of"


@with_fixtures
@given(count=st.integers(0, 200), seq_len=st.integers(8, 50), stride=st.integers(1, 50))
def test_each_token_belongs_to_the_window_that_gives_it_most_context(builder, count, seq_len, stride):
    builder = InputBuilder(builder.tokenizer, seq_len, stride)
    tokens = builder.tokenize(" the" * count)
    windows = [window for _, window in builder.windows(tokens)]
    for index in range(len(tokens.starts)):
        holding = [window for window in windows if window.start <= index < window.stop]
        best = max(holding, key=lambda w: min(index - w.start, w.stop - 1 - index) + 0.01 * (w.stop - w.start))
        assert [window.start for window in holding if window.is_max_context[index - window.start]] == [best.start]


WORDS = st.sampled_from(["the", "Ångström", "東京", "cafe\u0301", "😀", "@user_1", "http://a.b/c", ",", "New York"])


@with_fixtures
@given(st.lists(st.tuples(WORDS, st.sampled_from(["O", "B-a", "I-a", "I-b", "S-b", "E-a"])), min_size=1, max_size=60))
def test_entities_map_back_through_windows(builder, pairs):
    example = TaskExample("0", *zip(*pairs, strict=True))
    head = NERHead(NERHead.labels_in([example]), FinetuneSettings())
    assert entities_in(tagged(head, example, builder)) == entities_in(example.label)
    tokens = builder.tokenize(" ".join(example.texts))
    assert sum(map(head.loss_terms, head.samples([example], builder))) == tokens.has_text.sum()


def test_a_words_later_tokens_continue_its_entity_as_hf_pipelines_need(builder):
    example = TaskExample("0", ("qzx", "xqz", "zqx", "qxz"), ["B-x", "I-x", "O", "B-x"])
    head = NERHead(NERHead.labels_in([example]), FinetuneSettings())
    [sample] = head.samples([example], builder)
    taught = " ".join(head.output_labels[label] for label in sample.target if label != NO_LABEL)
    assert re.fullmatch(r"B-x( I-x){3,}( O){2,} B-x( I-x)+", taught)


def test_a_long_text_is_tokenized_in_chunks_as_it_would_be_whole(builder, monkeypatch):
    monkeypatch.setattr(encoding, "CHUNK_CHARACTERS", 100)
    text = "The  class, Café\n東京 is an object. " * 30
    whole, tokens = builder.tokenizer.encode(text, add_special_tokens=False), builder.tokenize(text)
    assert [text[start:end] for start, end in zip(tokens.starts, tokens.ends, strict=True)] == [
        text[start:end].strip() for start, end in whole.offsets
    ]

    [asked] = builder.leading_tokens(["Which?"])
    length = builder.max_text_tokens(2) - len(asked)
    windows = list(builder.windows(tokens, asked))
    assert [window.start for _, window in windows] == list(range(0, len(whole) - length + 12, 12))
    short = builder.tokenizer.encode("Which?", "the")
    at = short.sequence_ids.index(1)
    for inputs, window in windows:
        part = whole.ids[window.start : window.start + length]
        assert (inputs.ids.tolist(), inputs.text_start) == (short.ids[:at] + part + short.ids[-1:], at)
        assert inputs.token_types.tolist() == short.type_ids[:at] + short.type_ids[-1:] * (len(part) + 1)


@pytest.mark.parametrize(
    ("words", "tags"),
    [
        (("a", "", "\u200b", "b", ""), "B-x O O B-y O"),
        ((" ", "New", "\xa0", "\u200b", "York", " ", "Rome"), "O B-x I-x I-x I-x O B-x"),
        (("東", "京", "は", "大", "。", "Rome"), "B I O O O B"),
        ((), ""),
    ],
)
def test_blank_dropped_and_unspaced_words_keep_their_tags(builder, words, tags):
    example = TaskExample("0", words, tags.split())
    assert tagged(NERHead(NERHead.labels_in([example]), FinetuneSettings()), example, builder) == example.label


def check_spacing(backend):
    """Models that were fine-tuned earlier, or elsewhere, saw a space between the words of every script."""
    head, builder = NERHead(["O", "B", "I"], FinetuneSettings()), InputBuilder(backend, 48, 12)
    for words in (["The", "class", "is", "an", "object"], list("東京は大きい。"), ["東京", "は", "大きい"]):
        [sample] = head.samples([TaskExample("0", tuple(words), ["B"] * len(words))], builder)
        assert (sample.target == 1).sum() == len(words)
        assert sample.inputs.ids.tolist() == backend.encode(" ".join(words)).ids


def test_words_reach_the_model_with_spaces_between_them(kind_of_tokenizer):
    check_spacing(kind_of_tokenizer.backend)


def test_an_answer_that_no_window_holds_is_counted(builder, caplog):
    assert answered(question("the ", "class " * 60 + "name", " is"), builder) == ""
    assert "1 answers lie within no window" in caplog.text


@pytest.mark.parametrize("words", [(3, 4), (100, 4), (4, 100), (100, 100), (90, 100), (100, 90), (100,), (0, 3)])
@pytest.mark.parametrize("length", [31, 32])
def test_texts_are_cut_and_joined_as_the_tokenizer_would(kind_of_tokenizer, words, length):
    backend = type(kind_of_tokenizer.backend).from_str(kind_of_tokenizer.backend.to_str())
    texts = tuple(" ".join([word] * count) for word, count in zip(("the", "of"), words, strict=False))
    [sample] = ClassificationHead(["0"], FinetuneSettings()).samples(
        [TaskExample("0", texts, "0")], InputBuilder(backend, length, 8)
    )
    backend.enable_truncation(length)
    expected = backend.encode(*texts)
    assert (sample.inputs.ids.tolist(), sample.inputs.token_types.tolist()) == (expected.ids, expected.type_ids)


@cache
def real_examples(task, path):
    return list(TASKS[task].read(path, DataSettings(), True))


def check_real_labels(builder, shared_data, step):
    """An answer that starts or ends inside a token can only come back with the rest of that token."""
    examples = real_examples("squad", shared_data / "squad/dev-v1.1.json.gz")[::step]
    pairs = [(example.label[0].text.strip(), answered(example, builder)) for example in examples]
    assert [label for label, found in pairs if label not in found] == []
    exact = np.mean([label == found for label, found in pairs])

    sentences = real_examples("ner", shared_data / "ner/dev.conll")[:: max(1, step // 10)]
    head = NERHead(NERHead.labels_in(sentences), FinetuneSettings())
    assert [tagged(head, sentence, builder) for sentence in sentences] == [sentence.label for sentence in sentences]
    print(f"{exact:.2%} of {len(pairs):,} answers are exact")
    return exact


def test_real_labels_map_back(kind_of_tokenizer, shared_data):
    assert check_real_labels(InputBuilder(kind_of_tokenizer.backend, 384, 128), shared_data, step=100) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED)
def test_labels_map_back_under_released_tokenizers(name, shared_data):
    tokenizer = AutoTokenizer.from_pretrained(name)
    builder = InputBuilder(tokenizer.backend_tokenizer, 128, 42)
    [(inputs, _)] = builder.truncated([("Who is it?", "Me.")])
    assert inputs.ids.tolist() == tokenizer("Who is it?", "Me.").input_ids
    check_spacing(tokenizer.backend_tokenizer)
    assert [answered(question(*parts), builder) for parts in AWKWARD] == [answer for _, answer, _ in AWKWARD]
    assert check_real_labels(InputBuilder(tokenizer.backend_tokenizer, 384, 128), shared_data, step=4) > 0.97
