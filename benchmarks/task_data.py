"""Makes the retrieval and classification sets on which docs/measurements.md reports.

python -m benchmarks.task_data squad dev-v1.1.json.gz OUTPUT
python -m benchmarks.task_data authors novels-train.jsonl.gz OUTPUT
"""

import gzip
import json
import random
import sys
from collections import Counter
from pathlib import Path

AUTHORS, PASSAGES_PER_AUTHOR, WORDS_PER_PASSAGE = 8, 500, 40


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def write_beir(articles, folder):
    """Each of SQuAD's questions must find its paragraph. Titles are left out, since they give the article away."""
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    questions = [(f"p{number}", each) for number, paragraph in enumerate(paragraphs) for each in paragraph["qas"]]
    documents = ({"_id": f"p{number}", "title": "", "text": each["context"]} for number, each in enumerate(paragraphs))
    write_lines(folder / "corpus.jsonl", documents)
    write_lines(folder / "queries.jsonl", ({"_id": each["id"], "text": each["question"]} for _, each in questions))
    (folder / "qrels").mkdir(exist_ok=True)
    judgements = "".join(f"{each['id']}\t{document}\t1\n" for document, each in questions)
    (folder / "qrels/test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judgements}", encoding="utf-8")


def write_pairs(articles, path):
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    write_lines(
        path, ({"query": qa["question"], "positive": each["context"]} for each in paragraphs for qa in each["qas"])
    )


def read_articles(path):
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return json.load(file)["data"]


def squad(source, output):
    """`retrieval` has all 48 articles. `embed` trains on 30 and tunes on 6, and `held-out` has the other 12."""
    articles = read_articles(source)
    write_beir(articles, output / "retrieval")
    write_pairs(articles[:30], output / "embed/train.jsonl")
    write_pairs(articles[30:36], output / "embed/dev.jsonl")
    write_beir(articles[36:], output / "held-out")


def authors(source, output):
    """Who wrote a passage? The dev file's passages are from other parts of the novels than the training file's."""
    with gzip.open(source, "rt", encoding="utf-8") as file:
        parts = [(part["title"].partition("_")[0], part["text"].split()) for part in map(json.loads, file)]
    draw, rows = random.Random(0), {"train": [], "dev": []}
    for author, _ in Counter(author for author, _ in parts).most_common(AUTHORS):
        own = [words for name, words in parts if name == author]
        for split, chosen, count in (
            ("dev", own[::3], PASSAGES_PER_AUTHOR // 2),
            ("train", own[1::3] + own[2::3], PASSAGES_PER_AUTHOR),
        ):
            starts = [
                (words, at) for words in chosen for at in range(0, len(words) - WORDS_PER_PASSAGE, WORDS_PER_PASSAGE)
            ]
            passages = (" ".join(words[at : at + WORDS_PER_PASSAGE]) for words, at in draw.sample(starts, count))
            rows[split] += [{"text": passage, "label": author} for passage in passages]
    for split, of_split in rows.items():
        write_lines(output / f"authors/{split}.jsonl", of_split)


if __name__ == "__main__":
    {"squad": squad, "authors": authors}[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
