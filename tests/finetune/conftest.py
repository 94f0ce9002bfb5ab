import gzip
import json
import random
from functools import cache
from itertools import islice
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from megabpdec.finetune.encoding import InputBuilder
from megabpdec.preprocess.tokenizer_training import TokenizerSpec, train_tokenizer

STOP_WORDS = ["the", "of", "is", "to", "and", "in", "with", "for"]
KEYWORDS = ["class", "object", "name"]


@pytest.fixture(scope="session")
def tokenizers_by_kind():
    passages = [block for name in sorted(topics)[:12] for block in topics[name].split("\n\n") if block.strip()]
    passages += ["Café naïve Ångström. 東京は大きい。"] * 20

    @cache
    def trained(kind):
        is_folded = kind == "wordpiece"
        return train_tokenizer(passages, TokenizerSpec(kind, 500, 0, is_folded, is_folded), kind)

    return trained


@pytest.fixture(scope="session", params=["wordpiece", "bpe", "sentencepiece"])
def kind_of_tokenizer(request, tokenizers_by_kind):
    return tokenizers_by_kind(request.param)


@pytest.fixture
def builder(kind_of_tokenizer):
    return InputBuilder(kind_of_tokenizer.backend, seq_len=48, stride=12)


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Makes the folder of a BERT with random weights, in which each word of the toy tasks is one token."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *STOP_WORDS, *KEYWORDS]
    tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})

    def make(head="ForMaskedLM", **options):
        folder = tmp_path_factory.mktemp("model")
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        config = transformers.BertConfig(vocab_size=len(tokens), **sizes | {"max_position_embeddings": 24} | options)
        torch.manual_seed(0)
        getattr(transformers, f"Bert{head}")(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return str(folder)

    return make


@pytest.fixture(scope="session")
def backbone(small_model):
    return small_model(initializer_range=0.1)


@pytest.fixture(scope="session")
def excerpts(shared_data, tmp_path_factory):
    """The beginnings of the real GLUE, SQuAD and NER files, which are far quicker to read than the whole."""
    folder = tmp_path_factory.mktemp("excerpts")
    for pattern in ("glue/*/*.tsv", "ner/*.conll", "squad/*.json.gz"):
        for path in shared_data.glob(pattern):
            copy = folder / path.relative_to(shared_data)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".gz":
                with gzip.open(path, "rt", encoding="utf-8") as file:
                    start = file.read(500_000)
                first_article, _ = json.JSONDecoder().raw_decode(start, start.index("[") + 1)
                copy.with_suffix("").write_text(json.dumps({"data": [first_article]}))
            else:
                with path.open("rb") as file:
                    copy.write_bytes(b"".join(islice(file, 40 if path.suffix == ".tsv" else 1000)))
    return folder


def _toy_example(task, draw, number):
    words = draw.choices(STOP_WORDS, k=draw.randint(2, 40 if task in ("ner", "squad2") else 12))
    present = draw.sample(KEYWORDS, 1 if task in ("classify", "squad2") else draw.randint(0, 3))
    for keyword in present:
        words.insert(draw.randint(0, len(words)), keyword)
    text = " ".join(words)
    if task == "ner":
        return {"tokens": words, "tags": [f"B-{word}" if word in KEYWORDS else "O" for word in words]}
    if task == "squad2":
        answers = [{"text": word, "answer_start": text.index(word)} for word in present if word != "name"]
        return {"context": text, "qas": [{"id": f"q{number}", "question": "is the", "answers": answers}]}
    return {"text": text, "label": {"classify": "".join(present), "multilabel": present, "regress": len(present)}[task]}


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """Makes a task that is solved by finding keywords. Its passages need up to four of the small model's windows."""

    def make(task):
        folder, draw = tmp_path_factory.mktemp(task), random.Random(0)
        for split, size in (("train", 200), ("dev", 41), ("test", 5)):
            examples = [_toy_example(task, draw, number) for number in range(size)]
            if task == "squad2":
                (folder / f"{split}.json").write_text(json.dumps({"data": [{"paragraphs": examples}]}))
            else:
                (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, examples)))
        return folder

    return make
