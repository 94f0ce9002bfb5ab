"""A seeded sample of bounded size from a corpus of any size, and how well a tokenizer fits each source.

Learning a WordPiece, byte-level BPE or SentencePiece vocabulary from passages of text.
"""

import heapq
import io
import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import regex
import sentencepiece
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from megabpdec.data import tokenizer_formats as backends
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.preprocess import Kind
from megabpdec.preprocess.encode import bounded_pieces
from megabpdec.preprocess.shards import InputProgress, TextFiles

PASSAGE = 2000  # characters. Long documents are sampled in parts, so that none can fill the sample
SMALLEST_CHARGE = 50  # a shorter passage takes about as much memory
MEASURED_PER_SOURCE = 200_000  # bytes
MOST_FILES_LISTED = 50  # beyond this, a folder or glob is measured as one source
WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[^\s\p{Han}\p{Hiragana}\p{Katakana}]+")


class Reservoir:
    """Keeps the passages that drew the highest numbers, up to a total size."""

    def __init__(self, capacity: int) -> None:
        self.room = capacity
        self.heap: list[tuple[float, int, str]] = []
        self.threshold = 0.0  # without it, short passages would slip into the room that long ones leave

    def offer(self, draw: float, passage: str) -> None:
        if draw < self.threshold:
            return
        size = max(len(passage.encode()), SMALLEST_CHARGE)
        heapq.heappush(self.heap, (draw, size, passage))
        self.room -= size
        while self.room < 0:
            self.threshold, size, _ = heapq.heappop(self.heap)
            self.room += size

    def passages(self) -> list[str]:
        return [passage for _, _, passage in sorted(self.heap)]


@dataclass
class Sample:
    whole: Reservoir
    by_source: dict[str, Reservoir] = field(default_factory=lambda: defaultdict(lambda: Reservoir(MEASURED_PER_SOURCE)))
    documents: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    read_as: set[str] = field(default_factory=set)


def draw_sample(corpus: TextFiles, capacity: int, seed: int) -> Sample:
    """Every passage of the corpus has the same chance. `capacity` is in bytes."""
    sample, draws = Sample(Reservoir(capacity)), random.Random(seed)
    with InputProgress("Sampling", corpus.size) as progress:
        for index, chunk, done in corpus.chunks():
            source = corpus.sources[index]
            label = str(source) if len(corpus.sources) <= MOST_FILES_LISTED else source.argument
            sample.read_as.add(chunk.read_as)
            for document in chunk.documents(corpus.reading, sample.skipped):
                sample.documents += 1
                for passage in bounded_pieces(document if isinstance(document, str) else " ".join(document), PASSAGE):
                    draw = draws.random()
                    sample.whole.offer(draw, passage)
                    sample.by_source[label].offer(draw, passage)
            progress.update(done)
    if not sample.documents:
        raise UserError(f"The input holds no text to learn from (skipped: {dict(sample.skipped) or 'nothing'}).")
    return sample


def measure_fit(tokenizer: Tokenizer, passages: Sequence[str]) -> dict[str, float]:
    """Words are what spaces separate, and each Chinese or Japanese character."""
    ids = [token for row in tokenizer.encode(list(passages)) for token in row]
    words = sum(len(WORD.findall(passage)) for passage in passages)
    return {
        "tokens_per_word": round(len(ids) / max(words, 1), 3),
        "unknown_rate": ids.count(tokenizer.id_of("unk_token")) / max(len(ids), 1),
    }


# The alphabet is the commonest characters that cover this share of the text, however many that takes,
COVERAGE = 0.9995
# and then rarer ones, up to this share of the vocabulary. The rest are unknown.
ALPHABET_SHARE = 0.05


@dataclass(frozen=True)
class Recipe:
    kind: Kind
    vocab_size: int
    sentinels: int = 0
    lowercase: bool = False
    strip_accents: bool = False

    @property
    def roles(self) -> dict[str, str]:
        return backends.BERT_ROLES if self.kind == "wordpiece" else backends.ROBERTA_ROLES

    @property
    def steps(self) -> backends.Steps:
        return backends.folding(self.lowercase, self.strip_accents)

    @property
    def size_without_sentinels(self) -> int:
        return self.vocab_size - self.sentinels

    def require_room_for(self, alphabet: int) -> None:
        needed = len(self.roles) + alphabet + self.sentinels
        if self.vocab_size < needed:
            raise UserError(
                f"--vocab-size {self.vocab_size} is too small: the alphabet takes {alphabet:,} entries, "
                f"special tokens {len(self.roles)} and sentinels {self.sentinels}. Use at least {needed}."
            )


def train_tokenizer(passages: Sequence[str], recipe: Recipe, name: str) -> Tokenizer:
    if recipe.kind == "wordpiece":
        backend = _train_wordpiece(passages, recipe)
    elif recipe.kind == "bpe":
        backend = _train_byte_level(passages, recipe)
    else:
        backend = backends.sentencepiece(train_sentencepiece(passages, recipe), recipe.steps)
    backends.add_roles(backend, recipe.roles)
    backend.add_special_tokens([f"<extra_id_{k}>" for k in reversed(range(recipe.sentinels))])
    return Tokenizer(name, backend, recipe.roles)


def _train_wordpiece(passages: Sequence[str], recipe: Recipe) -> tokenizers.Tokenizer:
    learner = backends.wordpiece({}, recipe.steps)
    alphabet, _ = _choose_alphabet(passages, learner.normalizer, recipe.vocab_size)
    # The trainer would number these in hash order, which breaks ties and so changes every run's vocabulary.
    continuations = [
        f"##{character}"
        for character in alphabet
        if len(learner.pre_tokenizer.pre_tokenize_str(learner.normalizer.normalize_str(2 * character))) == 1
    ]
    recipe.require_room_for(len(alphabet) + len(continuations))
    trainer = trainers.WordPieceTrainer(
        vocab_size=recipe.size_without_sentinels,
        special_tokens=[*recipe.roles.values(), *continuations],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    learner.train_from_iterator(passages, trainer)
    return backends.wordpiece(learner.get_vocab(), recipe.steps)  # in which continuations aren't special


def _train_byte_level(passages: Sequence[str], recipe: Recipe) -> tokenizers.Tokenizer:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    recipe.require_room_for(len(alphabet))
    trainer = trainers.BpeTrainer(
        vocab_size=recipe.size_without_sentinels,
        special_tokens=list(recipe.roles.values()),
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend = backends.byte_level(models.BPE(), recipe.steps)
    backend.train_from_iterator(passages, trainer)
    return backend


def train_sentencepiece(passages: Sequence[str], recipe: Recipe) -> bytes:
    """A serialized unigram model, with the special tokens where RoBERTa has them."""
    normalizer = normalizers.Sequence([*recipe.steps, normalizers.NFKC()])
    alphabet, coverage = _choose_alphabet(passages, normalizer, recipe.vocab_size)
    recipe.require_room_for(len(alphabet) + 1)  # and the mark that starts a word
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(normalizer.normalize_str(passage) for passage in passages),
            model_writer=model,
            vocab_size=recipe.size_without_sentinels,
            hard_vocab_limit=False,
            character_coverage=coverage,
            max_sentence_length=1 << 30,  # longer passages would be dropped
            bos_id=0,
            pad_id=1,
            eos_id=2,
            unk_id=3,
            control_symbols=[recipe.roles["mask_token"]],
            minloglevel=2,
        )
    except RuntimeError as error:
        raise UserError(f"SentencePiece can't train on this text with this --vocab-size: {error}") from None
    return model.getvalue()


def _choose_alphabet(
    passages: Sequence[str], normalizer: normalizers.Normalizer, vocab_size: int
) -> tuple[list[str], float]:
    """The characters that get an entry, and the share of the text that they cover."""
    written: Counter[str] = Counter()
    for passage in passages:
        written.update(unicodedata.normalize("NFC", passage))
    counts: Counter[str] = Counter()
    for original, count in written.items():  # far quicker than normalizing the text
        for character in "".join(normalizer.normalize_str(original).split()):
            counts[character] += count
    if not counts:
        raise UserError("The text holds only spaces and control characters, so there is nothing to learn.")

    ranked = sorted(counts, key=lambda character: (-counts[character], character))
    covered = list(accumulate(counts[character] for character in ranked))
    needed = 1 + sum(total < COVERAGE * covered[-1] for total in covered)
    size = min(len(ranked), max(needed, int(ALPHABET_SHARE * vocab_size)))
    return ranked[:size], covered[size - 1] / covered[-1]
