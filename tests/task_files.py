"""Small encoders, and the files of the tasks that score them, made from the text of Python's manual."""

import json
import random
import re
import string
from collections import Counter

import transformers

from benchmarks.task_data import write_lines
from megabpdec.data.tokenizer import load_tokenizer
from tests.convert.helpers import hf_model


def random_encoder(folder, tokenizer, model_type="bert", kind=transformers.AutoModelForMaskedLM, **settings):
    hf_model(model_type, kind, **{"num_hidden_layers": 1, "max_position_embeddings": 40} | settings).save_pretrained(
        folder
    )
    tokenizer.save(folder, model_max_length=32)
    return str(folder)


def fixed_tokenizer(manual, folder):
    """The same in every test session, as a trained WordPiece isn't. So are the near-ties among a model's scores."""
    words = Counter(re.findall(r"[a-z]{2,}", (manual / "text.jsonl").read_text().lower()))
    characters = [*string.ascii_lowercase, *string.digits]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *characters]
    tokens += [f"##{each}" for each in characters] + [word for word, _ in words.most_common(400)]
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    return load_tokenizer(str(folder))


def paragraphs(manual, count):
    """Each begins in another way, so that none is cut to the same tokens as another."""
    texts = [json.loads(line)["text"] for line in (manual / "text.jsonl").read_text().splitlines()]
    return list({text[:20].lower(): text for text in texts[::3] if text[:20].replace(" ", "").isalpha()}.values())[
        :count
    ]


def some_words(text, draw, count=5):
    words = text.split()[:12]
    return " ".join(draw.sample(words, min(count, len(words))))


def write_retrieval_set(folder, corpus, queries, grades):
    write_lines(folder / "corpus.jsonl", ({"_id": id, "text": text} for id, text in corpus.items()))
    write_lines(folder / "queries.jsonl", ({"_id": id, "text": text} for id, text in queries.items()))
    (folder / "qrels").mkdir(exist_ok=True)
    rows = [f"{query}\t{document}\t{grade}\n" for query in grades for document, grade in grades[query].items()]
    (folder / "qrels/test.tsv").write_text("".join(["query-id\tcorpus-id\tscore\n", *rows]))
    return folder


def write_tasks(folder, manual):
    """`similarity`, `retrieval`, `embed` and `mlm`. Sharing words is what makes two texts match."""
    draw, texts = random.Random(0), paragraphs(manual, 150)
    pairs = []
    for first, other in zip(texts[:60], texts[60:], strict=False):
        kept = draw.randint(0, 5)
        second = " ".join(first.split()[:kept] + other.split()[kept:6])
        pairs.append({"sentence1": " ".join(first.split()[:6]), "sentence2": second, "score": kept / 2})
    write_lines(folder / "similarity/dev.jsonl", pairs)
    queries = {f"q{number}": some_words(text, draw) for number, text in enumerate(texts[100:140])}
    corpus = {f"d{number}": text for number, text in enumerate(texts[100:])}
    write_retrieval_set(folder / "retrieval", corpus, queries, {query: {f"d{query[1:]}": 1} for query in queries})
    for split, chosen in (("train", texts[:70] * 4), ("dev", texts[70:100])):
        write_lines(
            folder / f"embed/{split}.jsonl", ({"query": some_words(text, draw), "positive": text} for text in chosen)
        )
    write_lines(folder / "mlm/text.jsonl", ({"text": text} for text in texts[:60]))
    return folder
