"""Text that a tokenizer destroys is measured in characters, and stops the job."""

import json
import random
import string
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.errors import UserError
from megabpdec.preprocess import coverage, job
from megabpdec.preprocess.coverage import LostTextMeter, check_lost_text

LETTERS = string.ascii_lowercase + string.punctuation
ENGLISH = "the mill stood by the river.\n"  # 23 visible characters
RUSSIAN = "мельница стояла у реки\n"  # 19


def pipeline(model, normalizer=None, pre_tokenizer=None):
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer or pre_tokenizers.BertPreTokenizer()
    return backend


def numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


def uncased_bert(extra=""):
    letters = [prefix + letter for prefix in ("", "##") for letter in LETTERS + extra]
    vocabulary = numbered(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters])
    return pipeline(models.WordPiece(vocabulary, unk_token="[UNK]"), normalizers.BertNormalizer())


def unigram(unk_id=0):
    pieces = [("<unk>", 0.0), *((letter, -1.0) for letter in "▁" + LETTERS)]
    return pipeline(models.Unigram(pieces, unk_id), normalizers.NFKC(), pre_tokenizers.Metaspace())


BPE = pipeline(models.BPE(numbered(LETTERS), []))
FUSING = pipeline(models.BPE(numbered(["<unk>", *LETTERS]), [], unk_token="<unk>", fuse_unk=True))
SOME_BYTES = pipeline(models.BPE(numbered(LETTERS + "ĠÐ"), []), None, pre_tokenizers.ByteLevel())
WORD_LEVEL = pipeline(models.WordLevel(numbered(["[UNK]", "the"]), "[UNK]"))
ASCII_ONLY = pipeline(BPE.model, None, pre_tokenizers.Split(tokenizers.Regex("[^a-z]"), "removed"))


@pytest.mark.parametrize(
    ("backend", "text", "lost", "characters", "cause"),
    [
        (uncased_bert(), "the " + "m" * 101, 101, 104, "WordPiece's limit of 100 characters"),
        (uncased_bert(), "the реки", 4, 7, "lacks Cyrillic characters such as р"),
        (uncased_bert(), "the 東京", 2, 5, "lacks Chinese characters"),
        (uncased_bert(), "so good😂 😂", 6, 8, "lacks symbols such as 😂"),
        (uncased_bert("कल"), "कुल", 1, 3, "strips Devanagari marks such as ◌ु"),
        (uncased_bert(), "कुल", 3, 3, "lacks Devanagari characters"),
        (uncased_bert("นา"), "น้า", 1, 3, "strips Thai marks"),
        (uncased_bert("かき"), "かぎ", 1, 2, "strips Hiragana characters such as ぎ"),
        (unigram(), "the мельница", 8, 11, "lacks Cyrillic characters"),
        (FUSING, "the мельница", 8, 11, "lacks Cyrillic characters"),
        (BPE, "the реки", 4, 7, "no unknown token, so it drops Cyrillic"),
        (BPE, "THE mill", 3, 7, "drops Latin characters such as E H T"),
        (SOME_BYTES, "the ел", 2, 5, "no unknown token, so it drops Cyrillic"),
        (WORD_LEVEL, "the mill", 4, 7, "whole words are not in its vocabulary"),
        (ASCII_ONLY, "the реки!", 4, 8, "strips Cyrillic characters"),
    ],
)
def test_each_way_to_lose_text(backend, text, lost, characters, cause):
    measured = LostTextMeter(backend).measure([text])
    assert (measured.lost, measured.characters) == (lost, characters)
    assert cause in measured.describe("it")


@pytest.mark.parametrize(
    ("backend", "text"),
    [
        (uncased_bert(), "The CAFÉ\tcafe\u0301 Việt\u00ad\u200b\x01\ufeff \u00a0"),
        (uncased_bert("كتب"), "كَتَبَ"),
        (unigram(), "ﬁne ｗｉｄｅ <unk>"),
    ],
)
def test_cleaning_loses_nothing(backend, text):
    assert LostTextMeter(backend).measure([text]).lost == 0


@pytest.fixture
def preprocess(preprocess):
    uncased_bert().save("tokenizer.json")
    return lambda *arguments, **options: preprocess(*arguments, tokenizer="tokenizer.json", **options)


def write(name, text):
    Path(name).write_text(text, encoding="utf-8")


def test_long_proteins_stop_the_job_unless_that_is_accepted(preprocess):
    write("proteins.txt", f"{'M' * 240}\n{'K' * 10}\n" * 50)
    with pytest.raises(UserError, match=r"96\.0% of proteins\.txt \(12,000 of 12,500 .*limit of 100.*--max-lost"):
        preprocess("proteins.txt")
    assert not list(Path().glob("*out*"))
    summary = preprocess("proteins.txt", "--max-lost", 1)
    assert (summary["lost_rate"], summary["unknown_rate"]) == (0.96, 1 / 11)
    assert "loses 96.0%" in summary["notes"]


def test_even_a_tiny_corpus_that_is_destroyed_stops(preprocess):
    write("in.txt", RUSSIAN)
    with pytest.raises(UserError, match=r"100\.0% of in\.txt"):
        preprocess("in.txt")


def test_the_word_cache_counts_what_the_whole_texts_lose(preprocess, small_chunks):
    draws, fragments = random.Random(0), [*"     \n.東😂é\u0941", "the", "реки", "x" * 60]
    texts = ["a" + "".join(draws.choices(fragments, k=20)) for _ in range(300)]
    write("in.jsonl", "\n".join(map(json.dumps, texts)))
    summary, expected = preprocess("in.jsonl", "--max-lost", 1), LostTextMeter(uncased_bert()).measure(texts)
    assert (summary["lost_characters"], summary["characters"]) == (expected.lost, expected.characters)


def test_a_foreign_opening_or_quotation_passes(preprocess, small_chunks):
    write("a.txt", RUSSIAN * 300 + ENGLISH * 3000)
    write("b.txt", RUSSIAN)
    summary = preprocess("a.txt", "b.txt")
    assert summary["lost_characters"] == 301 * 19
    assert "7.7% of the text" in summary["notes"]


@pytest.mark.parametrize("workers", [1, 3])
def test_one_destroyed_file_stops_the_job(preprocess, small_chunks, workers):
    for name, text in {"a.txt": ENGLISH * 3000, "b.txt": RUSSIAN * 30, "c.txt": ENGLISH}.items():
        write(name, text)
    with pytest.raises(UserError, match=r"100\.0% of b\.txt \(570 of 570 characters\): its vocabulary lacks Cyrillic"):
        preprocess("*.txt", workers=workers)
    assert not list(Path().glob("out*"))


def test_one_foreign_document_among_many_files_passes(preprocess):
    for number in range(99):
        write(f"{number}.txt", ENGLISH * 10)
    write("z.txt", RUSSIAN * 52)
    assert preprocess("*.txt")["lost_characters"] == 988
    write("z.txt", RUSSIAN * 53)
    with pytest.raises(UserError, match=r"100\.0% of z\.txt"):
        preprocess("*.txt", output="stops")


def test_a_large_corpus_stops_before_anything_is_written(preprocess, small_chunks, monkeypatch):
    monkeypatch.setattr(job, "MEGABYTES_PER_FILE_TRIED", 0.01)
    monkeypatch.setattr(coverage, "MIN_LOST_TO_STOP_EARLY", 10_000)
    write("a.txt", RUSSIAN * 100 + ENGLISH * 2000)
    assert preprocess("a.txt", output="passes")["documents"] == 2100
    write("z.txt", RUSSIAN * 2000)
    monkeypatch.delattr(job.DatasetWriter, "append")
    with pytest.raises(UserError, match=r"100\.0% of z\.txt so far \(1\d,\d{3} of"):
        preprocess("*.txt")


def test_resuming_remembers_what_was_lost_and_may_accept_it(preprocess, small_chunks, monkeypatch):
    monkeypatch.setattr(job, "SECONDS_BETWEEN_SAVES", 0)
    write("a.txt", RUSSIAN * 500 + ENGLISH * 1000)
    for _ in range(2):
        with pytest.raises(UserError, match=r"29\.2% of a\.txt.*--max-lost"):
            preprocess("a.txt")
    summary = preprocess("a.txt", "--max-lost", 0.35)
    assert "Resuming" in summary["notes"] and summary["lost_characters"] == 500 * 19


def test_shards_from_before_characters_were_counted_merge(preprocess, run):
    write("a.txt", ENGLISH * 10)
    preprocess("a.txt", "--shard", "0/1")
    path = Path("out-00000-of-00001.json")
    metadata = json.loads(path.read_text())
    for key in ("characters", "lost_characters", "sentence_breaks"):
        del metadata["counts"][key]
    path.write_text(json.dumps(metadata))
    assert run("merge", "out", "--output", "merged")["lost_rate"] is None
    assert open_dataset("merged").documents == 10
    preprocess("a.txt", output="newer")
    assert run("merge", "out", "newer", "--output", "mixed")["lost_rate"] is None


def test_a_model_that_fails_without_an_unknown_token_is_refused():
    with pytest.raises(UserError, match="can't tokenize this text"):
        LostTextMeter(unigram(unk_id=None)).measure([RUSSIAN])


def test_fine_tuning_text_is_checked():
    check_lost_text(uncased_bert(), [ENGLISH], "train.csv", 0.1)
    with pytest.raises(UserError, match=r"45\.2% of train\.csv.*Choose a --model.*data.max_lost"):
        check_lost_text(uncased_bert(), [ENGLISH, RUSSIAN], "train.csv", 0.1)


@pytest.mark.slow
def test_released_tokenizers_pass_ordinary_text_and_fail_other_scripts(run, shared_data):
    def lost_rate(name, text):
        return run("preprocess", text, "--tokenizer", name, "--output", "out", "--overwrite")["lost_rate"]

    bert = "google-bert/bert-base-uncased"
    assert lost_rate(bert, shared_data / "corpus/wikipedia-valid.jsonl.gz") < 0.001
    write("tweets.txt", "just got home from the best weekend ever 😂😂 miss you all ❤️\n" * 100)
    assert lost_rate(bert, "tweets.txt") < 0.1
    write("hindi.txt", "किसान सुबह खेतों में काम करते हैं\n" * 100)
    assert lost_rate("FacebookAI/roberta-base", "hindi.txt") == 0
    with pytest.raises(UserError, match="Devanagari"):
        lost_rate(bert, "hindi.txt")
