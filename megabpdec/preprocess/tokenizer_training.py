"""`megabpdec tokenizer`: train a WordPiece, byte-level BPE or SentencePiece tokenizer on a subset of a corpus."""

import io
import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from megabpdec.data import tokenizer_formats as backends
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.preprocess import ReadOptions, TokenizerKind
from megabpdec.preprocess.subset import draw_subset
from megabpdec.utils.files import atomic, require_vacant

log = logging.getLogger(__name__)

# The alphabet is the commonest characters that cover this share of the text, however many that takes,
COVERAGE = 0.9995
# and then rarer ones, up to this share of the vocabulary. The rest are unknown.
ALPHABET_SHARE = 0.05


@dataclass(frozen=True)
class TokenizerSpec:
    kind: TokenizerKind
    vocab_size: int
    sentinels: int = 0
    lowercase: bool = False
    strip_accents: bool = False

    @property
    def roles(self) -> dict[str, str]:
        return backends.BERT_ROLES if self.kind == "wordpiece" else backends.ROBERTA_ROLES

    @property
    def normalization(self) -> backends.NormalizationSteps:
        return backends.normalization_steps(self.lowercase, self.strip_accents)

    @property
    def size_without_sentinels(self) -> int:
        return self.vocab_size - self.sentinels

    def check_alphabet_fits(self, alphabet: int) -> None:
        needed = len(self.roles) + alphabet + self.sentinels
        if self.vocab_size < needed:
            raise UserError(
                f"--vocab-size {self.vocab_size} is too small: the alphabet takes {alphabet:,} entries, "
                f"special tokens {len(self.roles)} and sentinels {self.sentinels}. Use at least {needed}."
            )


def make_tokenizer(
    texts: list[str], options: ReadOptions, spec: TokenizerSpec, output: Path, sample_mb: float, seed: int
) -> dict[str, Any]:
    """Draw a subset of the corpus, train, and save. Returns the command's summary."""
    require_vacant(output)
    if spec.sentinels >= spec.vocab_size:  # checked before the corpus is read
        raise UserError(f"--sentinels {spec.sentinels} would fill all of --vocab-size {spec.vocab_size}.")
    subset = draw_subset(texts, options, sample_mb, seed)
    log.info(f"Training on {subset.size:,} bytes of text.")
    trained = train_tokenizer(subset.whole.passages(), spec, str(output))
    with atomic(output) as temporary:
        trained.save(temporary)
    if trained.vocab_size < spec.vocab_size:
        log.warning(f"The text yields only {trained.vocab_size:,} of the {spec.vocab_size:,} entries asked for.")
    return subset.summary(trained, output)


def train_tokenizer(passages: Sequence[str], spec: TokenizerSpec, name: str) -> Tokenizer:
    if spec.kind == "wordpiece":
        backend = _train_wordpiece(passages, spec)
    elif spec.kind == "bpe":
        backend = _train_byte_level(passages, spec)
    else:
        backend = backends.sentencepiece(train_sentencepiece(passages, spec), spec.normalization)
    backends.add_special_tokens(backend, spec.roles)
    backend.add_special_tokens([f"<extra_id_{k}>" for k in reversed(range(spec.sentinels))])
    return Tokenizer(name, backend, spec.roles)


def _train_wordpiece(passages: Sequence[str], spec: TokenizerSpec) -> tokenizers.Tokenizer:
    backend = backends.wordpiece({}, spec.normalization)
    alphabet, _ = _choose_alphabet(passages, backend.normalizer, spec.vocab_size)
    # The trainer would number these in hash order, which breaks ties and so changes every run's vocabulary.
    continuations = [
        f"##{character}"
        for character in alphabet
        if len(backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(2 * character))) == 1
    ]
    spec.check_alphabet_fits(len(alphabet) + len(continuations))
    trainer = trainers.WordPieceTrainer(
        vocab_size=spec.size_without_sentinels,
        special_tokens=[*spec.roles.values(), *continuations],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    backend.train_from_iterator(passages, trainer)
    return backends.wordpiece(backend.get_vocab(), spec.normalization)  # in which continuations aren't special


def _train_byte_level(passages: Sequence[str], spec: TokenizerSpec) -> tokenizers.Tokenizer:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    spec.check_alphabet_fits(len(alphabet))
    trainer = trainers.BpeTrainer(
        vocab_size=spec.size_without_sentinels,
        special_tokens=list(spec.roles.values()),
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend = backends.byte_level(models.BPE(), spec.normalization)
    backend.train_from_iterator(passages, trainer)
    return backend


def train_sentencepiece(passages: Sequence[str], spec: TokenizerSpec) -> bytes:
    """A serialized unigram model, with the special tokens where RoBERTa has them."""
    normalizer = normalizers.Sequence([*spec.normalization, normalizers.NFKC()])
    alphabet, coverage = _choose_alphabet(passages, normalizer, spec.vocab_size)
    spec.check_alphabet_fits(len(alphabet) + 1)  # and the mark that starts a word
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(normalizer.normalize_str(passage) for passage in passages),
            model_writer=model,
            vocab_size=spec.size_without_sentinels,
            hard_vocab_limit=False,
            character_coverage=coverage,
            max_sentence_length=1 << 30,  # longer passages would be dropped
            bos_id=0,
            pad_id=1,
            eos_id=2,
            unk_id=3,
            control_symbols=[spec.roles["mask_token"]],
            minloglevel=2,
        )
    except RuntimeError as error:
        raise UserError(f"SentencePiece can't train on this text with this --vocab-size: {error}") from None
    return model.getvalue()


def _choose_alphabet(
    passages: Sequence[str], normalizer: normalizers.Normalizer, vocab_size: int
) -> tuple[list[str], float]:
    """The characters that get an entry, and the share of the text that they cover."""
    raw_counts: Counter[str] = Counter()
    for passage in passages:
        raw_counts.update(unicodedata.normalize("NFC", passage))
    counts: Counter[str] = Counter()
    for original, count in raw_counts.items():  # far quicker than normalizing the text
        for character in "".join(normalizer.normalize_str(original).split()):
            counts[character] += count
    if not counts:
        raise UserError("The text holds only spaces and control characters, so there is nothing to learn.")

    ranked = sorted(counts, key=lambda character: (-counts[character], character))
    covered = list(accumulate(counts[character] for character in ranked))
    needed = 1 + sum(total < COVERAGE * covered[-1] for total in covered)
    size = min(len(ranked), max(needed, int(ALPHABET_SHARE * vocab_size)))
    return ranked[:size], covered[size - 1] / covered[-1]
