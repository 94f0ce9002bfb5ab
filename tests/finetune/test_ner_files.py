"""The layouts of real NER datasets, written here with the same two sentences."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megabpdec.errors import UserError
from megabpdec.finetune.job import finetune
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks.ner import entities_in
from megabpdec.finetune.tasks.tagged import read_tagged

WORDS = [("Jost", "wohnt", "in", "Kassel", "."), ("Der", "Ruderverein", "Kassel", "ehrt", "Jost", "Alt")]
TAGS = [["B-PER", "O", "O", "B-LOC", "O"], ["O", "B-ORG", "I-ORG", "O", "B-PER", "I-PER"]]
COLUMNS = {
    "word": WORDS,
    "tag": TAGS,
    "n": [range(1, 6), range(1, 7)],
    "running": [range(5), range(5, 11)],
    "sentence": [["s-a"] * 5, ["s-b"] * 6],
    "pos": [["NE", "V", "P", "NE", "."], ["D", "N", "NE", "V", "NE", "NE"]],
    "chunk": [["B-NP", "B-VP", "B-PP", "B-NP", "O"], ["B-NP", "I-NP", "I-NP", "B-VP", "B-NP", "I-NP"]],
    "nested": [["O"] * 5, ["O", "O", "B-LOC", "O", "O", "O"]],
    "fine": [["B-man", "O", "O", "B-city", "O"], ["O", "B-club", "I-club", "O", "B-man", "I-man"]],
    "number": [[1, 0, 0, 3, 0], [0, 4, 5, 0, 1, 2]],
}
NAMES = ["O", "B-PER", "I-PER", "B-LOC", "B-ORG", "I-ORG"]


def conll(line, comment="", top="", between="\n"):
    sentences = []
    for index, words in enumerate(WORDS):
        cells = [{name: column[index][at] for name, column in COLUMNS.items()} for at in range(len(words))]
        sentences.append(comment + "".join(line.format(**row) + "\n" for row in cells))
    return top + between.join(sentences)


@pytest.fixture
def examples(tmp_path):
    def examples_of(content, name="a.conll", labelled=True, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_tagged(tmp_path / name, DataSettings(**settings), labelled))

    return examples_of


@pytest.fixture
def read(examples):
    def words_and_tags(*arguments, **options):
        found = examples(*arguments, **options)
        assert [example.problem for example in found if example.problem] == []
        return [example.texts for example in found], [example.label for example in found]

    return words_and_tags


LAYOUTS = {
    "conll-2003": conll("{word} {pos} {chunk} {tag}", top="-DOCSTART- -X- -X- O\n\n"),
    "conll-2003-german": conll("{word} {word} {pos} {chunk} {tag}"),
    "conll-2002": conll("{word} {pos} {tag}", top="-DOCSTART- -DOCSTART- O\n"),
    "chunks-last": conll("{word}\t{tag}\t{chunk}"),
    "germeval": conll("{n}\t{word}\t{tag}\t{nested}", "#\thttps://example.org/a\t[2020-01-01]\t\n"),
    "nested-first": conll("{word}\t{nested}\t{tag}"),
    "nothing-nested": conll("{n}\t{word}\t{tag}\tO"),
    "universal-ner": conll("{n}\t{word}\t{tag}\t-\tanna", "# sent_id = 1\n# text = Plan B O\n"),
    "multiconer": conll("{word} _ _ {tag}", "# id 5f3a domain=de\n"),
    "wikiann": conll("de:{word}\t{tag}"),
    "wnut": conll("{word}\t{tag}", between="\t\n"),
    "klue": conll("{word}\t{tag}", "## klue-ner_00001\t<Jost:PS> wohnt\n"),
    "offsets": conll("{running}\t{running}-{running}\t{word}\t{tag}"),
    "tag-first": conll("{tag}\t{word}"),
    "header": conll("{pos}\t{word}\t{fine}\t{tag}", top="POS\tToken\tfine\tNER\n"),
    "sentence-ids": conll("{sentence}\t{word}\t{tag}", top="sentence_id\twords\tlabels\n", between=""),
    "text-header": conll("{word}\t{tag}", top="text\tlabel\n-DOCSTART-\tO\n"),
    "comment-like-a-header": conll("{word} {tag}", top="# columns: id, word, tag\n"),
    "word-boundaries": conll("{word} S {tag}"),
    "tags-twice": conll("{word} {tag} {tag}"),
    "commas": conll("{word},{tag}", top="word,tag\n", between=",\n"),
    "aligned": conll("{word}\t{tag}").replace("Jost\t", "Jost\t\t"),
    "windows": conll("{word}\t{tag}").replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_sentences(read, layout):
    assert read(LAYOUTS[layout]) == (WORDS, TAGS)
    assert read(LAYOUTS[layout], labelled=False) == (WORDS, [None, None])


@pytest.mark.parametrize("line", ["{word}", "{n}\t{word}", "{word} _ _", "{n}\t{word}\t_\t_"])
def test_a_test_file_needs_no_tags(read, line):
    assert read(conll(line, "# id 5f3a\n"), labelled=False)[0] == WORDS


def test_a_table_may_give_only_each_sentences_first_word_an_id(read):
    table = 'Sentence #,Word,POS,Tag\nSentence: 1,Rome,NNP,B-geo\n,",",",",O\nSentence: 2,It,PRP,O\n'
    assert read(table, "a.csv") == ([("Rome", ","), ("It",)], [["B-geo", "O"], ["O"]])


ODD_WORDS = ("#", "#love", '"', "\xa0", "10\xa0000", " ", "\u3000", "\u2028", "I", "=1+1", "a,b", "-")


@pytest.mark.parametrize("separator", ["\t", " "])
@pytest.mark.parametrize("first", ODD_WORDS, ids=ascii)
def test_odd_words_are_words_even_at_the_start_of_a_sentence(read, separator, first):
    words = (first, *ODD_WORDS)
    [found], tags = read("# a comment\n" + "".join(f"{word}{separator}O\n" for word in words))
    assert [word or " " for word in found] == list(words) and tags == [["O"] * len(words)]


@pytest.mark.parametrize(("name", "separator", "header"), [("a.tsv", "\t", ""), ("a.csv", ";", "word;tag\n")])
def test_a_spreadsheets_quotes_are_removed(read, name, separator, header):
    words, saved = ("He", "said", ",", '"', "New York", ";"), io.StringIO()
    csv.writer(saved, delimiter=separator).writerows((word, "O") for word in words)
    assert read(header + saved.getvalue(), name)[0] == [words]


def test_a_number_or_a_symbol_may_be_the_first_word(read):
    assert read("1 CD O\n\nEU NNP O\n\n# SYM O\n")[0] == [("1",), ("EU",), ("#",)]
    assert read("#love\nit\n\n#\n1\n", labelled=False)[0] == [("#love", "it"), ("#", "1")]


@pytest.mark.parametrize(
    "content",
    [
        "BRCA1 NN B-GENE\nand CC O\nTP53 NN B-GENE",
        "1999 CD B-DATE\n. . O",
        "ha UH O\nha UH O",
        "I PRP O",
        "Very RB B-ADJP O\nBritish JJ I-ADJP B-MISC",
        "#rome\t\tB-LOC\nis\tO\nbig\tO",
        "# O\nis VB O\nbig JJ O",
    ],
)
def test_a_tiny_file_has_its_words_first_and_its_tags_last(read, content):
    words, tags = zip(*((line.split()[0], line.split()[-1]) for line in content.splitlines()), strict=True)
    assert read(content) == ([words], [list(tags)])


def test_the_word_i_is_no_tag_in_a_test_file(read):
    assert read("I PRP", labelled=False)[0] == [("I",)]


@pytest.mark.parametrize("last", ["Bo B-PER O", "Bo O B-PER"])
def test_two_annotations_are_not_taken_for_nested_entities(read, last):
    """Or else train and dev could be read by different columns."""
    with pytest.raises(UserError, match=r"data.label=2 .* or data.label=3"):
        read(f"Ann B-PER B-PER\nand O O\n{last}")


@pytest.mark.parametrize(
    ("tags", "kinds"),
    [
        ("B-a I-a I-a O B-b", "ab"),
        ("I-a I-a I-a O I-b", "ab"),
        ("B-a I-a E-a O S-b", "ab"),
        ("B-a I-a L-a O U-b", "ab"),
        ("B-a M-a E-a O S-b", "ab"),
        ("B_a I_a I_a O B_b", "ab"),
        ("b-a i-a i-a o b-b", "ab"),
        ("X-B X-I X-I O Y_B", "XY"),
        ("PER PER PER O art-film", ("PER", "art-film")),
        ("B I I O B", ("", "")),
    ],
)
def test_every_scheme_gives_the_same_entities(read, tags, kinds):
    _, [found] = read("".join(f"{word} {tag}\n" for word, tag in zip("青石河在京", tags.split(), strict=True)))
    assert entities_in(found) == {(kinds[0], 0, 2), (kinds[1], 4, 4)}


@pytest.mark.parametrize(
    ("content", "question", "settings"),
    [
        (conll("{word} {tag} {fine}"), r"data.label=2 \(B-PER, O, B-LOC\) or data.label=3 \(B-man", {"label": "2"}),
        (conll("{word}\t{fine}\t{tag}", top="word\tfine\tcoarse\n"), "data.label=NAME", {"label": "coarse"}),
        (conll("t{n} {word} {tag}"), r"data.text=1 \(t1, t2, t3\) or data.text=2 \(Jost", {"text": "2"}),
        (conll("{sentence} {n} {word} {tag}"), r"data.text=1 \(s-a, s-b\) or data.text=3", {"text": "3"}),
    ],
    ids=["number", "name", "word-ids", "sentence-ids"],
)
def test_columns_that_no_rule_tells_apart_are_asked_for(read, content, question, settings):
    with pytest.raises(UserError, match=question):
        read(content)
    assert read(content, **settings) == (WORDS, TAGS)


def test_a_setting_that_fits_no_column_is_named(read, caplog):
    with pytest.raises(UserError, match="has no column 3: its columns are 1 to 2"):
        read(LAYOUTS["wnut"], label="3")
    assert read(LAYOUTS["wnut"], label="ner", tags=NAMES) == (WORDS, TAGS)
    assert "data.label=ner has no effect" in caplog.text and "data.tags has no effect" in caplog.text


def test_a_test_file_of_whole_sentences_is_bad(examples):
    [example] = examples("Jost wohnt in Kassel .\nEr rudert .\nDer Verein ehrt ihn\n", labelled=False)
    assert "it has 5 fields" in example.problem


def test_numbered_tags_take_their_names_from_a_setting_or_from_the_file(examples, read):
    records = [{"tokens": words, "ner_tags": tags} for words, tags in zip(WORDS, COLUMNS["number"], strict=True)]
    lines = "\n".join(map(json.dumps, records))
    assert all("data.tags=" in example.problem for example in examples(lines, "a.jsonl"))
    assert "tag 4 has no name" in examples(lines, "a.jsonl", tags=NAMES[:4])[1].problem
    assert read(lines, "a.jsonl", tags=NAMES) == (WORDS, TAGS)
    assert read(conll("{word} {chunk} {number}"), tags=NAMES) == (WORDS, TAGS)
    assert read('{"tokens": ["a"], "ner_tags": [-1]}', "a.jsonl") == ([("a",)], [None])

    features = {"ner_tags": {"feature": {"names": NAMES, "_type": "ClassLabel"}, "_type": "List"}}
    metadata, saved = {"huggingface": json.dumps({"info": {"features": features}})}, io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records, metadata=metadata), saved)
    assert read(saved.getvalue(), "a.parquet") == (WORDS, TAGS)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b"Rome NE B-NP PER", "the tag 'PER' is not O, B-kind or I-kind"),
        (b"Rome NE B-NP B", "the tag 'B' is not"),
        (b"Rome NE B-NP B-Loc", "'Loc' and 'LOC' differ only in case"),
        (b"Rome NE B-NP", "in 4 fields"),
        (b"New York NE B-NP B-LOC", "If its word holds spaces, use tabs"),
        (b"Rome", "should hold a word and its tag"),
        (b"#Rome NE B-NP 0", "numbers"),
        (b"K\xf6ln NE B-NP B-LOC", "data.encoding="),
    ],
)
def test_a_bad_line_spoils_only_its_sentence(examples, line, problem):
    *good, bad = examples(conll("{word} {pos} {chunk} {tag}").encode() + b"\n" + line + b"\nis V B-VP O\n")
    assert [example.label for example in good] == TAGS
    assert problem in bad.problem and bad.location.endswith("line 14") and len(bad.texts) == 2


def test_bad_records_are_listed_together_and_keep_their_place_in_the_predictions(backbone, tmp_path):
    good = json.dumps({"tokens": ["the", "=a\tb", "\u200b", "class"], "tags": ["O", "O", "O", "B"]})
    bad = ['{"tokens": ["a", "b"], "tags": ["O"]}', '{"tokens": "a b"', '{"tokens": [], "tags": []}']
    (tmp_path / "train.jsonl").write_text(good)
    (tmp_path / "dev.jsonl").write_text("\n".join([*bad, good]))
    with pytest.raises(UserError, match=r"(?s)line 1: .*each of the 2 words.*line 2: .*JSON.*data.skip_bad"):
        finetune("ner", backbone, tmp_path, None, ["train.steps=1"])
    settings = ["train.steps=12", "optimizer.lr=0.01", "data.skip_bad=true", "data.max_lost=1"]
    assert finetune("ner", backbone, tmp_path, tmp_path / "model", settings).score == 100
    assert (tmp_path / "model.predictions/dev.conll").read_text().split("\n\n") == [
        *["a\t_\nb\t_", "# no words", "# no words"],
        *["the\tO\n=a b\tO\n\u200b\tO\nclass\tB", ""],
    ]
