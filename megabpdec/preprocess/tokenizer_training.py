"""`megabpdec tokenizer`: train a WordPiece, byte-level BPE or SentencePiece tokenizer on a subset of a corpus."""

import io
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from megabpdec.data import tokenizer_formats as backends
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.preprocess import ReadOptions, TokenizerKind
from megabpdec.preprocess.coverage import count_characters
from megabpdec.preprocess.normalization import JOINERS, Casing, Normalization
from megabpdec.preprocess.subset import draw_subset
from megabpdec.utils.files import atomic, require_vacant

log = logging.getLogger(__name__)

# The alphabet is the commonest characters that cover this share of the text, however many that takes,
COVERAGE = 0.9995
# and then rarer ones, up to this share of the vocabulary. The rest are unknown.
ALPHABET_SHARE = 0.05
PASSAGES_COUNTED_AT_ONCE = 500

# WordPiece gives up on a longer word, so those are cut. Its time per character grows with the word's length.
MAX_WORD_LENGTH = 100
# GPT-2's pattern, except that a word goes on through combining marks and joiners, and takes a zero-width space first.
WORD_WITH_MARKS = (
    rf"'s|'t|'re|'ve|'m|'ll|'d|[ \u200b]?\p{{L}}[\p{{L}}\p{{M}}{JOINERS}]*"
    r"| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class TokenizerSpec:
    kind: TokenizerKind
    vocab_size: int
    sentinels: int = 0
    lowercase: bool = False
    strip_accents: bool = False
    casing: Casing = "auto"

    @property
    def roles(self) -> dict[str, str]:
        return backends.BERT_ROLES if self.kind == "wordpiece" else backends.ROBERTA_ROLES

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
    if spec.casing != "auto" and not spec.lowercase:
        raise UserError(f"--casing {spec.casing} only says how to lowercase. Add --lowercase, or omit --casing.")
    subset = draw_subset(texts, options, sample_mb, seed)
    log.info(f"Training on {subset.size:,} bytes of text.")
    trained = train_tokenizer(subset.whole.passages(), spec, str(output))
    with atomic(output) as temporary:
        trained.save(temporary)
    if trained.vocab_size < spec.vocab_size:
        log.warning(f"The text yields only {trained.vocab_size:,} of the {spec.vocab_size:,} entries asked for.")
    return subset.summary(trained, output)


def train_tokenizer(passages: Sequence[str], spec: TokenizerSpec, name: str) -> Tokenizer:
    characters: Counter[str] = Counter()
    for start in range(0, len(passages), PASSAGES_COUNTED_AT_ONCE):
        batch = passages[start : start + PASSAGES_COUNTED_AT_ONCE]
        characters += count_characters([unicodedata.normalize("NFC", passage) for passage in batch])
    normalization = Normalization.for_text(characters, spec.lowercase, spec.strip_accents, spec.casing)
    if spec.lowercase:  # the alphabet is chosen from single characters, and Σ is ς only at the end of a word
        characters += Counter({"ς": characters["Σ"]})

    if spec.kind == "wordpiece":
        backend = _train_wordpiece(passages, characters, normalization, spec)
    elif spec.kind == "bpe":
        backend = _train_byte_level(passages, normalization, spec)
    else:
        backend = _train_sentencepiece(passages, characters, normalization, spec)
    backends.add_special_tokens(backend, spec.roles)
    backend.add_special_tokens([f"<extra_id_{k}>" for k in reversed(range(spec.sentinels))])
    return Tokenizer(name, backend, spec.roles)


def _train_wordpiece(
    passages: Sequence[str], characters: Counter[str], normalization: Normalization, spec: TokenizerSpec
) -> tokenizers.Tokenizer:
    backend = _wordpiece({}, normalization, runs_of=["."])
    alphabet, _ = _choose_alphabet(characters, backend.normalizer, spec.vocab_size)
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
    # A new pipeline, in which continuations aren't special, and an unknown character doesn't take its word with it.
    known = "".join(map(re.escape, sorted(alphabet)))
    return _wordpiece(backend.get_vocab(), normalization, runs_of=[f"[{known}]", f"[^{known}]"])


def _wordpiece(vocabulary: dict[str, int], normalization: Normalization, runs_of: list[str]) -> tokenizers.Tokenizer:
    """BERT's pipeline, except that words are cut into runs of one of the given classes of characters."""
    unknown = backends.BERT_ROLES["unk_token"]
    model = models.WordPiece(vocabulary, unk_token=unknown, max_input_chars_per_word=MAX_WORD_LENGTH)
    runs = Regex("|".join(f"{characters}{{1,{MAX_WORD_LENGTH}}}" for characters in runs_of))
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(normalization.for_wordpiece())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(runs, "isolated")]
    )
    backend.decoder = decoders.WordPiece()
    return backend


def _train_byte_level(
    passages: Sequence[str], normalization: Normalization, spec: TokenizerSpec
) -> tokenizers.Tokenizer:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    spec.check_alphabet_fits(len(alphabet))
    trainer = trainers.BpeTrainer(
        vocab_size=spec.size_without_sentinels,
        special_tokens=list(spec.roles.values()),
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence(normalization.for_byte_level())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if normalization.has_marks or normalization.has_joiners:
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        words = pre_tokenizers.Split(Regex(WORD_WITH_MARKS), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    backend.decoder = decoders.ByteLevel()
    backend.train_from_iterator(passages, trainer)
    return backend


def _train_sentencepiece(
    passages: Sequence[str], characters: Counter[str], normalization: Normalization, spec: TokenizerSpec
) -> tokenizers.Tokenizer:
    """A unigram model, with the special tokens where RoBERTa has them."""
    steps = normalization.for_sentencepiece()
    normalizer = normalizers.Sequence(steps)
    alphabet, coverage = _choose_alphabet(characters, normalizer, spec.vocab_size)
    spec.check_alphabet_fits(len(alphabet) + 1)  # and the mark that starts a word
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(normalizer.normalize_str(passage) for passage in passages),
            model_writer=model,
            vocab_size=spec.size_without_sentinels,
            hard_vocab_limit=False,
            normalization_rule_name="identity",  # its own rules can't keep joiners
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
    return backends.sentencepiece(model.getvalue(), steps)


def _choose_alphabet(
    characters: Counter[str], normalizer: normalizers.Normalizer, vocab_size: int
) -> tuple[list[str], float]:
    """The characters that get an entry, and the share of the text that they cover."""
    counts: Counter[str] = Counter()
    for original, count in characters.items():  # far quicker than normalizing the text
        for character in "".join(normalizer.normalize_str(original).split()):
            counts[character] += count
    if not counts:
        raise UserError("The text holds only spaces and control characters, so there is nothing to learn.")

    ranked = sorted(counts, key=lambda character: (-counts[character], character))
    covered = list(accumulate(counts[character] for character in ranked))
    needed = 1 + sum(total < COVERAGE * covered[-1] for total in covered)
    size = min(len(ranked), max(needed, int(ALPHABET_SHARE * vocab_size)))
    return ranked[:size], covered[size - 1] / covered[-1]
