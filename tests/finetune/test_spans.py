"""Gold answers and tags go to tokens, become a perfect model's logits, and must come back."""

import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from megabpdec.finetune.encoding import Encoder
from megabpdec.finetune.settings import DataSettings, Settings, load_settings
from megabpdec.finetune.tasks.base import Example
from megabpdec.finetune.tasks.classification import Classes
from megabpdec.finetune.tasks.ner import Entities, entities_in
from megabpdec.finetune.tasks.qa import Answer, Answers, AnswersOrNone
from megabpdec.finetune.tasks.registry import TASKS
from megabpdec.objectives.batch import NO_LABEL

ANSWERS = AnswersOrNone([], load_settings(["answer.max_len=400"], {}))
RELEASED = ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def answered(example, encoder):
    outputs = []
    for row in ANSWERS.rows([example], encoder):
        assert len(row.inputs.ids) <= encoder.seq_len
        logits = np.zeros((len(row.inputs.ids), 2))
        logits[row.target, [0, 1]] = 10
        outputs.append((row, logits))
    return ANSWERS.answer(ANSWERS.decide(example, outputs))


def tagged(head, example, encoder):
    outputs = [(row, np.eye(len(head.labels))[row.target.clip(0)]) for row in head.rows([example], encoder)]
    return head.decide(example, outputs)


def question(before, answer, after):
    return Example("0", ("Which?", before + answer + after), [Answer(answer, len(before))])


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
def test_an_awkward_answer_maps_back(encoder, parts):
    assert answered(question(*parts), encoder) == parts[1]


def test_an_answer_maps_back_from_every_place_in_the_windows(encoder):
    for words in range(70):
        assert answered(question("the " * words, "class object", " is" * (70 - words)), encoder) == "class object"


def test_no_answer_maps_back_even_from_an_empty_passage(encoder):
    for passage in ("the class " * 50, "", "  "):
        assert answered(Example("0", ("Which " * 100, passage), []), encoder) == ""


def test_an_answer_is_in_the_passage_in_order_and_short_enough(encoder):
    head, example = Answers([], load_settings(["answer.max_len=2"], {})), question("the ", "of", " is the in")
    [row] = head.rows([example], encoder)
    logits, at = np.zeros((len(row.inputs.ids), 2)), row.target[0]
    logits[:2] = logits[-1] = 50  # [CLS], the question and [SEP]
    logits[at, 0], logits[[at - 1, at, at + 3], 1] = 20, [9, 5, 9]
    assert head.decide(example, [(row, logits)]).text == "of"


@with_fixtures
@given(count=st.integers(0, 200), room=st.integers(1, 50))
def test_each_token_belongs_to_the_window_that_gives_it_most_context(encoder, count, room):
    tokens = encoder.tokens(" the" * count)
    windows = encoder.windows(tokens, room)
    for place in range(len(tokens.ids)):
        holding = [window for window in windows if window.start <= place < window.stop]
        best = max(holding, key=lambda w: min(place - w.start, w.stop - 1 - place) + 0.01 * (w.stop - w.start))
        assert [window.start for window in holding if window.owned[place - window.start]] == [best.start]


WORDS = st.sampled_from(["the", "Ångström", "東京", "cafe\u0301", "😀", "@user_1", "http://a.b/c", ",", "New York"])


@with_fixtures
@given(st.lists(st.tuples(WORDS, st.sampled_from(["O", "B-a", "I-a", "I-b", "S-b", "E-a"])), min_size=1, max_size=60))
def test_entities_map_back_through_windows(encoder, pairs):
    example = Example("0", *zip(*pairs, strict=True))
    head = Entities(Entities.labels_in([example]), Settings())
    assert entities_in(tagged(head, example, encoder)) == entities_in(example.gold)
    tokens = encoder.tokens(" ".join(example.texts))
    assert sum(map(head.weight, head.rows([example], encoder))) == tokens.is_written.sum()


def test_a_words_later_tokens_continue_its_entity_as_stock_pipelines_need(encoder):
    example = Example("0", ("qzx", "xqz", "zqx", "qxz"), ["B-x", "I-x", "O", "B-x"])
    head = Entities(Entities.labels_in([example]), Settings())
    [row] = head.rows([example], encoder)
    taught = " ".join(head.labels[label] for label in row.target if label != NO_LABEL)
    assert re.fullmatch(r"B-x( I-x){3,}( O){2,} B-x( I-x)+", taught)


def test_a_long_text_is_tokenized_in_pieces_as_it_would_be_whole(encoder):
    text = "The  class, Café\n東京 is an object. " * 2100
    whole, tokens = encoder.backend.encode(text, add_special_tokens=False), encoder.tokens(text)
    assert tokens.ids.tolist() == whole.ids
    assert [text[start:end] for start, end in zip(tokens.starts, tokens.ends, strict=True)] == [
        text[start:end].strip() for start, end in whole.offsets
    ]


def test_a_word_that_gives_no_token_does_not_shift_the_others(encoder):
    example = Example("0", ("a", "", "\u200b", "b", ""), ["B-x", "O", "O", "B-y", "O"])
    assert tagged(Entities(Entities.labels_in([example]), Settings()), example, encoder) == example.gold


@pytest.mark.parametrize("words", [(3, 4), (100, 4), (4, 100), (100, 100), (90, 100), (100, 90), (100,)])
@pytest.mark.parametrize("length", [31, 32])
def test_texts_are_cut_and_joined_as_the_tokenizer_would(kind_of_tokenizer, words, length):
    backend = type(kind_of_tokenizer.backend).from_str(kind_of_tokenizer.backend.to_str())
    texts = tuple(" ".join([word] * count) for word, count in zip(("the", "of"), words, strict=False))
    [row] = Classes(["0"], Settings()).rows([Example("0", texts, "0")], Encoder(backend, length, 8))
    backend.enable_truncation(length)
    expected = backend.encode(*texts)
    assert (row.inputs.ids.tolist(), row.inputs.types.tolist()) == (expected.ids, expected.type_ids)


def check_real_golds(encoder, shared_data, step):
    """An answer that starts or ends inside a token can only come back with the rest of that token."""
    examples = list(TASKS["squad"].read(shared_data / "squad/dev-v1.1.json.gz", DataSettings(), True))[::step]
    pairs = [(example.gold[0].text.strip(), answered(example, encoder)) for example in examples]
    assert [gold for gold, found in pairs if gold not in found] == []
    exact = np.mean([gold == found for gold, found in pairs])

    sentences = list(TASKS["ner"].read(shared_data / "ner/dev.conll", DataSettings(), True))[:: max(1, step // 10)]
    head = Entities(Entities.labels_in(sentences), Settings())
    assert [tagged(head, sentence, encoder) for sentence in sentences] == [sentence.gold for sentence in sentences]
    print(f"{exact:.2%} of {len(pairs):,} answers are exact")
    return exact


def test_real_golds_map_back(kind_of_tokenizer, shared_data):
    assert check_real_golds(Encoder(kind_of_tokenizer.backend, 384, 128), shared_data, step=100) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED)
def test_golds_map_back_under_released_tokenizers(name, shared_data):
    tokenizer = AutoTokenizer.from_pretrained(name)
    encoder = Encoder(tokenizer.backend_tokenizer, 128, 42)
    assert encoder.join(*encoder.ids(["Who is it?", "Me."])).ids.tolist() == tokenizer("Who is it?", "Me.").input_ids
    assert [answered(question(*parts), encoder) for parts in AWKWARD] == [answer for _, answer, _ in AWKWARD]
    assert check_real_golds(Encoder(tokenizer.backend_tokenizer, 384, 128), shared_data, step=4) > 0.97
