"""A dataset's ids, the saved tokenizer's under `AutoTokenizer`, and the source's are the same."""

import tempfile
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from megabpdec.data.tokenizer import load_saved_tokenizer, load_tokenizer
from tests.data import tokenizer_cases as cases
from tests.jobs import rare
from tests.lookalikes import LOOKALIKES


def examples(count):
    checks, phases = list(HealthCheck), [Phase.generate]
    return settings(max_examples=count, derandomize=True, deadline=None, suppress_health_check=checks, phases=phases)


def identity(tokenizer):
    return tokenizer.fingerprint, tokenizer.rules, tokenizer.roles


def check_agreement(name, texts, expected, folder):
    """`expected` has each text's ids without framing. Returns the saved tokenizer as `transformers` reads it."""
    assert cases.dataset_ids(name, texts, folder, "--max-lost", 1) == expected
    tokenizer = load_tokenizer(str(name))
    tokenizer.save(folder / "checkpoint")
    load_saved_tokenizer(folder / "checkpoint").save(folder / "saved")  # as `export` does
    (folder / "saved/config.json").write_text('{"model_type": "bert"}')  # which must not choose the class
    if tokenizer.vocab_size < 10_000:  # released ones would take seconds
        for again in (load_tokenizer(str(folder / "saved")), load_saved_tokenizer(folder / "checkpoint")):
            assert identity(again) == identity(tokenizer)

    saved = AutoTokenizer.from_pretrained(folder / "saved")
    assert saved.get_vocab() == tokenizer.backend.get_vocab()
    assert saved(texts, add_special_tokens=False).input_ids == expected
    if "cls_token" in tokenizer.roles:
        cls, sep = tokenizer.id_of("cls_token"), tokenizer.id_of("sep_token")
        assert saved(texts).input_ids == [[cls, *ids, sep] for ids in expected]
        first, second = expected[:2]
        assert saved(*texts[:2]).input_ids in ([cls, *first, *between, *second, sep] for between in ([sep], [sep] * 2))
    [written] = tokenizer.encode([" and ".join(sorted(tokenizer.reserved_tokens))])
    assert not set(written) & set(map(tokenizer.backend.token_to_id, tokenizer.reserved_tokens)) - {
        tokenizer.unknown_id
    }
    return saved


def check_built(builder, draw):
    backend, roles = builder(draw)
    cases.add_usual_extras(draw, backend, roles)
    with tempfile.TemporaryDirectory() as temporary:
        name, source = cases.save_in_a_usual_way(draw, backend, roles, Path(temporary, "source"))
        texts = draw(cases.texts())
        saved = check_agreement(name, texts, source(texts, add_special_tokens=False).input_ids, Path(temporary))
        assert {role: getattr(saved, role) for role in roles} == roles


@pytest.mark.parametrize("builder", cases.BUILDERS)
@examples(3)
@given(st.data())
def test_what_the_tokenizers_library_builds(builder, data):
    check_built(builder, data.draw)


@pytest.mark.slow
@examples(25)
@given(st.sampled_from(cases.BUILDERS), st.data())
def test_more_of_what_the_tokenizers_library_builds(builder, data):
    check_built(builder, data.draw)


SENTENCEPIECE_OPTIONS = st.fixed_dictionaries(
    {
        "model_type": st.sampled_from(["unigram", "bpe", "char"]),
        "normalization_rule_name": st.sampled_from(["identity", "nmt_nfkc"]),
        "user_defined_symbols": st.sampled_from([cases.CUSTOM_TOKENS, [], ["[CLS]", "[SEP]", "[MASK]", "\n"]]),
        "control_symbols": st.sampled_from([[], ["<mask>", "<ctrl>"]]),
        **dict.fromkeys(
            ["byte_fallback", "split_digits", "split_by_whitespace", "allow_whitespace_only_pieces"], st.booleans()
        ),
    }
)


@pytest.mark.parametrize("add_dummy_prefix", [True, False])
@pytest.mark.parametrize("remove_extra_whitespaces", [True, False])
@examples(3)
@given(SENTENCEPIECE_OPTIONS, cases.texts())
def test_what_sentencepiece_builds(add_dummy_prefix, remove_extra_whitespaces, options, texts):
    spacing = {"add_dummy_prefix": add_dummy_prefix, "remove_extra_whitespaces": remove_extra_whitespaces}
    model = cases.train_sentencepiece(**spacing, **options)
    with tempfile.TemporaryDirectory() as temporary:
        Path(temporary, "spiece.model").write_bytes(model)
        expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(texts)
        check_agreement(Path(temporary, "spiece.model"), texts, expected, Path(temporary))


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "sentencepiece"])
@examples(2)
@given(st.lists(st.sampled_from(["--lowercase", "--strip-accents", "--sentinels=2"]), unique=True), cases.texts())
def test_our_own(kind, options, texts):
    with tempfile.TemporaryDirectory() as temporary:
        corpus, folder = Path(temporary, "text.txt"), Path(temporary, "source")
        corpus.write_text("\n".join(cases.CORPUS))
        cases.run("tokenizer", corpus, "--kind", kind, "--vocab-size", 700, "--output", folder, *options)
        source = AutoTokenizer.from_pretrained(folder)
        saved = check_agreement(folder, texts, source(texts, add_special_tokens=False).input_ids, Path(temporary))
        assert saved(*texts[:2]) == source(*texts[:2])


@pytest.mark.parametrize("name", LOOKALIKES)
@examples(1)
@given(cases.texts())
def test_those_shaped_like_todays_encoders(name, texts):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "source")
        LOOKALIKES[name]().save_pretrained(folder)
        source = AutoTokenizer.from_pretrained(folder)
        saved = check_agreement(folder, texts, source(texts, add_special_tokens=False).input_ids, Path(temporary))
    assert saved.special_tokens_map.items() >= source.special_tokens_map.items()
    assert (saved.cls_token, saved.sep_token) == (
        source.cls_token or source.bos_token,
        source.sep_token or source.eos_token,
    )


RELEASED = [
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/roberta-base",
    rare("FacebookAI/xlm-roberta-base"),
    "distilbert/distilbert-base-uncased",
    "answerdotai/ModernBERT-base",
    "albert/albert-base-v2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "openai-community/gpt2",
    "google-t5/t5-small",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED)
@examples(1)
@given(cases.texts())
def test_the_released_ones(name, texts):
    source = AutoTokenizer.from_pretrained(name)
    with tempfile.TemporaryDirectory() as temporary:
        saved = check_agreement(name, texts, source(texts, add_special_tokens=False).input_ids, Path(temporary))
    if source.cls_token:
        masked = f"The {source.mask_token} is open."
        assert saved(masked, texts[1]).input_ids == source(masked, texts[1]).input_ids
