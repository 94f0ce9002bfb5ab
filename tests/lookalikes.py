"""Small lookalikes of released encoders: their class, and their tokenizer's pipeline and special tokens."""

import json

import tokenizers
import transformers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.convert.helpers import odd_model
from tests.data.tokenizer_cases import CORPUS

TEXTS = [*CORPUS, *["the of is to and in with for class object name"] * 9, "a the"]
WORDS_AND_NUMBERS = Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+")


def _bpe(pre_tokenizer, decoder, first_tokens=(), alphabet=(), normalizer=None, **options):
    backend = tokenizers.Tokenizer(models.BPE(**options))
    backend.normalizer, backend.pre_tokenizer, backend.decoder = normalizer, pre_tokenizer, decoder
    sizes = {"vocab_size": 900, "special_tokens": list(first_tokens), "initial_alphabet": list(alphabet)}
    backend.train_from_iterator(TEXTS, trainers.BpeTrainer(show_progress=False, **sizes))
    return backend


def _byte_level(splitter=None, use_regex=True, **options):
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    pre_tokenizer = pre_tokenizers.Sequence([splitter, last]) if splitter else last
    return _bpe(pre_tokenizer, decoders.ByteLevel(), alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)


def _framed(backend, single, pair, **roles):
    used = [(token, backend.token_to_id(token)) for token in set(pair.split()) - {"$A", "$B"}]
    template = processors.TemplateProcessing(single, pair, used)
    backend.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), template])
    inputs = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **roles)


def modernbert():
    """Runs of spaces and the special tokens come after the BPE's own entries."""
    backend = _byte_level(normalizer=normalizers.NFC())
    roles = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad", "mask")}
    backend.add_tokens(["   ", "  "])
    backend.add_special_tokens([AddedToken(token, lstrip=token == "[MASK]") for token in roles.values()])
    backend.add_tokens(["[unused0]"])
    return _framed(backend, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", **roles)


def mmbert():
    """Gemma's: SentencePiece's BPE, which falls back to bytes."""
    first = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", *(f"<0x{n:02X}>" for n in range(256))]
    decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    options = {"normalizer": normalizers.Replace(" ", "▁"), "unk_token": "<unk>", "byte_fallback": True}
    pipeline = json.loads(_bpe(pre_tokenizers.Metaspace(), decoder, first, **options).to_str())
    del pipeline["added_tokens"][6:]  # the bytes are ordinary entries
    roles = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk", "mask")}
    backend = tokenizers.Tokenizer.from_str(json.dumps(pipeline))
    return _framed(backend, "<bos> $A <eos>", "<bos> $A <eos> $B <eos>", cls_token="<bos>", sep_token="<eos>", **roles)


def eurobert():
    """Llama 3's. It has no unknown token, pads with its end token, and puts nothing before a text."""
    backend = _byte_level(pre_tokenizers.Split(WORDS_AND_NUMBERS, "isolated"), use_regex=False, ignore_merges=True)
    start, end, mask = "<|begin_of_text|>", "<|end_of_text|>", "<|mask|>"
    backend.add_special_tokens([start, end, AddedToken(mask, lstrip=True), "<|reserved_special_token_0|>"])
    roles = {"bos_token": start, "eos_token": end, "pad_token": end, "mask_token": mask}
    return _framed(backend, f"$A {end}", f"$A {end} $B {end}", **roles)


def ultrabert():
    """One token, with the id 0, starts, ends and pads a text."""
    end = "<|endoftext|>"
    backend = _byte_level(pre_tokenizers.Digits(individual_digits=True), first_tokens=[end, "<|mask|>"])
    roles = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), end)
    return _framed(backend, f"{end} $A {end}", f"{end} $A {end} $B {end}", mask_token="<|mask|>", **roles)


def _unigram_pieces():
    learner = tokenizers.SentencePieceUnigramTokenizer()
    learner.train_from_iterator(TEXTS, vocab_size=600, show_progress=False)
    return [tuple(piece) for piece in json.loads(learner.to_str())["model"]["vocab"]]


def camembert():
    """Its <s> and </s> follow fairseq's unused tokens."""
    first = ["<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>", "<unk>NOTUSED", "<s>", "</s>"]
    vocab = [*((token, 0.0) for token in first), *_unigram_pieces(), ("<mask>", 0.0)]
    return transformers.CamembertTokenizer(vocab=vocab)


def albert():
    first = ["<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]"]
    return transformers.AlbertTokenizer(vocab=[*((token, 0.0) for token in first), *_unigram_pieces()])


def distilbert():
    return transformers.DistilBertTokenizer().train_new_from_iterator(TEXTS, 900, show_progress=False)


LOOKALIKES = {each.__name__: each for each in (modernbert, mmbert, eurobert, ultrabert, camembert, albert, distilbert)}


def saved_encoder(name, folder):
    tokenizer = LOOKALIKES[name]()
    sizes = {"vocab_size": max(tokenizer.get_vocab().values()) + 1, "pad_token_id": tokenizer.pad_token_id}
    code = {"auto_map": {"AutoModel": "modeling_eurobert.EuroBertModel"}} if name == "eurobert" else {}
    odd_model("modernbert" if name == "mmbert" else name, **sizes, **code).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
