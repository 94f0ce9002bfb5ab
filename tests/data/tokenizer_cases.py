"""Text in ten scripts, and the usual ways to build and save a tokenizer."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from functools import cache

import sentencepiece
import tokenizers
import transformers
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers
from typer.main import get_command

from megabpdec.cli import app
from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.data.tokenizer_formats import BERT_ROLES, ROBERTA_ROLES
from tests.datasets import ids_of

SENTENCES = {
    "Latin": "The miller's café isn't open in İstanbul, Straße 12 costs 1,234.5 ﬁne crowns!",
    "Cyrillic": "Мельник идёт к тихой реке, и его собака спит.",
    "Greek": "Ο μυλωνάς πηγαίνει στο ήσυχο ποτάμι, ΟΔΟΣ ΜΥΛΟΥ.",
    "Arabic": "يمشي الطَّحَّان إلى النهر الهادئ، وكلبه نائم.",
    "Hebrew": "הטוחן הולך אל הנהר הַשָּׁקֵט, וכלבו ישן.",
    "Devanagari": "कुल कल फूल फल किताब नदी के पास में है।",
    "Tamil": "ஆலைக்காரர் அமைதியான ஆற்றுக்கு நடக்கிறார்.",
    "Thai": "คนโม่แป้งเดินไปที่แม่น้ำ สุนัขของเขาหลับอยู่",
    "Hangul": "방앗간 주인이 조용한 강으로 걸어간다.",
    "Japanese": "学生は図書館で本を読む。 ガラスの窓、 東京は大きい。",
}
WORDS = [word for sentence in SENTENCES.values() for word in sentence.split()]
CUSTOM_TOKENS = ["[URL]", "<user>"]
SPACES = [" ", " ", " ", "  ", "\n", "\t", "\u00a0", ""]
CORPUS = [*SENTENCES.values(), *SENTENCES.values(), "[ URL ] < user > [url]  a\tb\nc\u00a0d"]


@st.composite
def texts(draw):
    """The ten sentences, and their words in other orders and spacings. One of the words may be unknown."""
    parts = st.tuples(st.sampled_from([*WORDS, *CUSTOM_TOKENS * 5, "☃"]), st.sampled_from(SPACES)).map("".join)
    mixed = st.builds(lambda *all: "".join(all), st.sampled_from(["", " ", "  "]), st.just("miller "), *[parts] * 8)
    spaced = [" The miller", "  The  miller ", "[URL] is <user>, [URL]<user> ", "a<user>b"]
    return [*SENTENCES.values(), *spaced, *draw(st.lists(mixed, min_size=4, max_size=4))]


@cache
def _cli():
    return get_command(app)


def run(*arguments):
    """Runs a command in this process, and returns its warnings."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as stderr:
        assert not _cli().main(list(map(str, arguments)), standalone_mode=False)
    return stderr.getvalue()


def dataset_ids(tokenizer, documents, folder, *options):
    """The ids that `preprocess` writes for each document. The dataset is `folder / "data"`."""
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    arguments = ["--tokenizer", tokenizer, "--output", folder / "data", "--workers", 1, *options]
    run("preprocess", folder / "corpus.jsonl", *arguments)
    dataset = open_dataset(folder / "data")
    return [ids_of(dataset, index).tolist() for index in range(len(dataset.lengths))]


def trained(learner, roles, **options):
    options = {"vocab_size": 700, "special_tokens": list(roles.values()), "show_progress": False} | options
    learner.train_from_iterator(CORPUS, **options)
    return tokenizers.Tokenizer.from_str(learner.to_str()), roles


def bert_wordpiece(draw):
    flags = {name: draw(st.booleans()) for name in ("lowercase", "strip_accents", "handle_chinese_chars")}
    return trained(tokenizers.BertWordPieceTokenizer(**flags), BERT_ROLES)


def byte_level_bpe(draw):
    flags = {name: draw(st.booleans()) for name in ("add_prefix_space", "lowercase", "trim_offsets")}
    return trained(tokenizers.ByteLevelBPETokenizer(**flags), ROBERTA_ROLES)


def sentencepiece_bpe(draw):
    return trained(tokenizers.SentencePieceBPETokenizer(add_prefix_space=draw(st.booleans())), ROBERTA_ROLES)


def sentencepiece_unigram(draw):
    learner = tokenizers.SentencePieceUnigramTokenizer(add_prefix_space=draw(st.booleans()))
    return trained(learner, ROBERTA_ROLES, unk_token="<unk>")


def char_bpe(draw):
    flags = {name: draw(st.booleans()) for name in ("lowercase", "split_on_whitespace_only")}
    return trained(tokenizers.CharBPETokenizer(**flags), ROBERTA_ROLES)


def assembled(draw):
    """As the library's tutorial has it: any model, with any normalizer and pre-tokenizer."""
    roles = draw(st.sampled_from([BERT_ROLES, ROBERTA_ROLES]))
    options = {"vocab_size": 700, "special_tokens": list(roles.values()), "show_progress": False}
    unknown = roles["unk_token"]
    kinds = [
        (models.BPE(unk_token=unknown), trainers.BpeTrainer(**options)),
        (models.WordPiece(unk_token=unknown), trainers.WordPieceTrainer(**options)),
        (models.Unigram(), trainers.UnigramTrainer(unk_token=unknown, **options)),
    ]
    model, trainer = draw(st.sampled_from(kinds))
    backend = tokenizers.Tokenizer(model)
    steps = [normalizers.NFD(), normalizers.NFKC(), normalizers.Lowercase(), normalizers.Strip()]
    backend.normalizer = normalizers.Sequence(draw(st.lists(st.sampled_from(steps), max_size=2)))
    splitters = [
        pre_tokenizers.Whitespace(),
        pre_tokenizers.Metaspace(prepend_scheme="first"),
        pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Digits(individual_digits=True)]),
        pre_tokenizers.Split(Regex(r"\s*\S+"), "isolated"),
    ]
    backend.pre_tokenizer = draw(st.sampled_from(splitters))
    backend.train_from_iterator(CORPUS, trainer)
    return backend, roles


def word_level(draw):
    backend = tokenizers.Tokenizer(models.WordLevel(unk_token="[UNK]"))
    backend.pre_tokenizer = draw(st.sampled_from([pre_tokenizers.Whitespace(), pre_tokenizers.BertPreTokenizer()]))
    backend.train_from_iterator(CORPUS, trainers.WordLevelTrainer(special_tokens=list(BERT_ROLES.values())))
    return backend, BERT_ROLES


def llama_style(draw):
    """Spaces are handled by the normalizer, and there is no pre-tokenizer."""
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=draw(st.booleans())))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=list(ROBERTA_ROLES.values()), show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    return backend, ROBERTA_ROLES


def retrained(draw):
    """`train_new_from_iterator` on one of the classes of `transformers`."""
    kind = draw(st.sampled_from([transformers.BertTokenizer, transformers.RobertaTokenizer]))
    new = kind().train_new_from_iterator(CORPUS, 700, show_progress=False)
    return new.backend_tokenizer, BERT_ROLES if kind is transformers.BertTokenizer else ROBERTA_ROLES


BUILDERS = [
    bert_wordpiece,
    byte_level_bpe,
    sentencepiece_bpe,
    sentencepiece_unigram,
    char_bpe,
    assembled,
    word_level,
    llama_style,
    retrained,
]


def add_usual_extras(draw, backend, roles):
    """A post-processor, which may be missing or wrong, added tokens, and stored truncation and padding."""
    cls, sep = ((roles[role], backend.token_to_id(roles[role])) for role in ("cls_token", "sep_token"))
    frames = [
        backend.post_processor,
        processors.BertProcessing(sep, cls),
        processors.RobertaProcessing(sep, cls),
        processors.ByteLevel(),
        processors.TemplateProcessing(single=f"{cls[0]} $A {sep[0]}", special_tokens=[cls, sep]),
        processors.BertProcessing((sep[0], 20), (cls[0], 21)),  # the ids of another vocabulary
    ]
    backend.post_processor = draw(st.sampled_from(frames))
    flags = {name: draw(st.booleans()) for name in ("lstrip", "rstrip", "single_word", "normalized")}
    backend.add_special_tokens([CUSTOM_TOKENS[0]])
    backend.add_tokens([AddedToken(CUSTOM_TOKENS[1], special=draw(st.booleans()), **flags)])
    if draw(st.booleans()):
        backend.enable_truncation(8)
        backend.enable_padding(pad_id=backend.token_to_id(roles["pad_token"]), pad_token=roles["pad_token"], length=8)


def save_in_a_usual_way(draw, backend, roles, folder):
    """Returns the name to load, and the same tokenizer as `transformers` reads it."""
    way = draw(st.sampled_from(["version 5", "version 4", "no roles", "only the ends", "bare", "class"]))
    names = {"cls_token": "bos_token", "sep_token": "eos_token"} if way == "only the ends" else {}
    stated = {} if way in ("no roles", "bare") else {names.get(role, role): token for role, token in roles.items()}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **stated).save_pretrained(folder)
    if way == "version 4":
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
        (folder / "special_tokens_map.json").write_text(json.dumps(roles | {"additional_special_tokens": ["crowns"]}))
    if way == "class" and isinstance(backend.model, models.WordPiece):  # which overrules tokenizer.json
        config = {"tokenizer_class": "BertTokenizer", "do_lower_case": False, "strip_accents": False}
        if not backend.normalizer.normalize_str("A é 図書").replace("A é 図書", ""):
            (folder / "tokenizer_config.json").write_text(
                json.dumps(config | roles | {"tokenize_chinese_chars": False})
            )
    if way == "bare":
        backend.save(str(folder / "tokenizer.json"))
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    return folder / "tokenizer.json" if way == "bare" else folder, reference


def train_sentencepiece(**options):
    model = io.BytesIO()
    options = {"vocab_size": 700, "hard_vocab_limit": False, "character_coverage": 1.0, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, minloglevel=2, **options
    )
    return model.getvalue()
