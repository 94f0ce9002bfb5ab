"""Named entity recognition (NER): a tag for each word, predicted at the word's first token.

Long texts are read in sliding windows.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from megabpdec.finetune.encoding import InputBuilder, TokenizedText
from megabpdec.finetune.tasks.base import SampleLogits, Scores, TaskExample, TaskHead, TaskSample, percent
from megabpdec.objectives.batch import NO_LABEL

log = logging.getLogger(__name__)

TAG = re.compile(r"O|[BIMESLU](-.+)?")


class Entity(NamedTuple):
    kind: str
    first: int  # word indices, inclusive
    last: int


def entities_in(tags: Sequence[str]) -> set[Entity]:
    """Reads IOB1, IOB2, IOBES, BILOU or BMES tags as conlleval does: an I- that continues no entity starts one."""
    found: list[Entity] = []
    open_kind = None
    for index, tag in enumerate(tags):
        role, kind = tag[0], tag[2:]
        if role in "IMEL" and kind == open_kind:
            found[-1] = found[-1]._replace(last=index)
        elif role != "O":
            found.append(Entity(kind, index, index))
        open_kind = kind if role in "BIM" else None
    return set(found)


def _tag(role: str, kind: str) -> str:
    """A file with one kind of entity may leave the kind out."""
    return f"{role}-{kind}" if kind else role


def _as_iob2(tags: Sequence[str]) -> list[str]:
    iob2 = ["O"] * len(tags)
    for kind, first, last in entities_in(tags):
        iob2[first : last + 1] = [_tag("B", kind), *[_tag("I", kind)] * (last - first)]
    return iob2


def _first_tokens(words: Sequence[str], tokens: TokenizedText) -> np.ndarray:
    """For each word, the index of its first token, or -1 if the tokenizer drops the word."""
    lengths = np.array([len(word) for word in words], int)
    starts = np.cumsum(lengths + 1) - lengths - 1
    with_text = np.flatnonzero(tokens.has_text)
    following = np.searchsorted(tokens.ends[with_text], starts, side="right")
    is_in_word = np.append(tokens.starts[with_text], len(tokens.text))[following] < starts + lengths
    return np.where(is_in_word, np.append(with_text, -1)[following], -1)


def _entity_scores(true: int, predicted: int, correct: int) -> Scores:
    return {
        "f1": percent(2 * correct, true + predicted),
        "precision": percent(correct, predicted),
        "recall": percent(correct, true),
    }


class NERHead(TaskHead):
    """An example's `texts` are its words, and its `label` is the list of their tags."""

    hf_class = "ForTokenClassification"
    predictions_suffix = ".conll"

    @classmethod
    def labels_in(cls, examples: Sequence[TaskExample]) -> list[str]:
        kinds = sorted({tag[2:] for example in examples for tag in example.label if tag != "O"})
        return ["O", *(_tag(role, kind) for kind in kinds for role in "BI")]

    def unknown_labels(self, example: TaskExample) -> list[str]:
        kinds = {label[2:] for label in self.output_labels if label != "O"}
        return [tag for tag in example.label if tag != "O" and tag[2:] not in kinds]

    def samples(self, examples: Sequence[TaskExample], builder: InputBuilder) -> Iterator[TaskSample]:
        dropped = 0
        for index, example in enumerate(examples):
            # With spaces in every script, since fine-tuned models expect the tokens of `is_split_into_words=True`.
            tokens = builder.tokenize(" ".join(example.texts))
            firsts = _first_tokens(example.texts, tokens)
            dropped += sum(bool(example.texts[word].strip()) for word in np.flatnonzero(firsts < 0))
            token_targets = self._token_targets(example.label or [], firsts, tokens)
            for inputs, window in builder.windows(tokens):
                in_window = np.where(window.is_max_context, token_targets[window.start : window.stop], NO_LABEL)
                target = np.full(len(inputs.ids), NO_LABEL)
                target[inputs.text_start : inputs.text_start + len(in_window)] = in_window
                yield TaskSample(index, inputs, target, window)
        if dropped:
            log.warning(f"The tokenizer gives no token for {dropped:,} words, so they are O unless inside an entity.")

    def _token_targets(self, tags: Sequence[str], firsts: np.ndarray, tokens: TokenizedText) -> np.ndarray:
        """A word's later tokens continue its entity, since Hugging Face pipelines read every token's tag."""
        label_ids = {label: index for index, label in enumerate(self.output_labels)}
        targets = np.full(len(tokens.starts), NO_LABEL)
        stop = len(targets)
        for first, tag in zip(firsts[::-1], reversed(_as_iob2(tags)), strict=False):
            if first >= 0:
                targets[first:stop] = label_ids.get(tag if tag == "O" else f"I{tag[1:]}", NO_LABEL)
                targets[first] = label_ids.get(tag, NO_LABEL)
                stop = first
        return np.where(tokens.has_text, targets, NO_LABEL)

    def loss_terms(self, sample: TaskSample) -> int:
        return int((sample.target != NO_LABEL).sum())

    def loss_sum(self, logits: Tensor, targets: Tensor, is_token: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=NO_LABEL, reduction="sum")

    def predict(self, example: TaskExample, outputs: SampleLogits) -> list[str]:
        label_ids = []  # one for each token of the text, from the window that gives the token most context
        for sample, logits in outputs:
            assert sample.window is not None
            tokens, best = sample.window.tokens, logits[sample.inputs.text_start :].argmax(axis=1)
            label_ids += best[np.flatnonzero(sample.window.is_max_context)].tolist()
        firsts = _first_tokens(example.texts, tokens)
        tags = [self.output_labels[label_ids[first]] if first >= 0 else "O" for first in firsts]
        # A word without a token, such as a space, belongs to the entity that continues across it.
        with_token = np.flatnonzero(firsts >= 0)
        for gap in np.flatnonzero(np.diff(with_token) > 1):
            before, after = with_token[gap : gap + 2]
            for kind, first, last in entities_in([tags[before], tags[after]]):
                if first < last:
                    tags[before + 1 : after] = [_tag("I", kind)] * (after - before - 1)
        return tags

    def scores(self, labels: Sequence[list[str]], predictions: Sequence[list[str]]) -> Scores:
        """Micro-averaged over whole entities, and by type. An entity is right only if its type and both ends are."""
        true, predicted, correct = Counter[str](), Counter[str](), Counter[str]()
        for in_labels, found in zip(map(entities_in, labels), map(entities_in, predictions), strict=True):
            for counter, entities in ((true, in_labels), (predicted, found), (correct, in_labels & found)):
                counter.update(entity.kind for entity in entities)
        scores = _entity_scores(true.total(), predicted.total(), correct.total())
        for kind in self._kinds:
            of_kind = _entity_scores(true[kind], predicted[kind], correct[kind])
            scores |= {f"{metric}/{kind}": value for metric, value in of_kind.items()}
        return scores

    def counts(self, labels: Sequence[list[str]]) -> dict[str, int]:
        true = Counter(entity.kind for tags in labels for entity in entities_in(tags))
        by_kind = {f"entities/{kind}": true[kind] for kind in self._kinds}
        return {"examples": len(labels), "entities": true.total(), **by_kind}

    @property
    def _kinds(self) -> list[str]:
        """The named types of entity that the model has outputs for."""
        return sorted({label[2:] for label in self.output_labels} - {""})

    def write_predictions(self, path: Path, examples: Sequence[TaskExample], predictions: Sequence[Any]) -> None:
        """Every sentence keeps its place. The words of a skipped one get CoNLL's mark for a missing value."""
        with path.open("w", encoding="utf-8") as file:
            for example, predicted in zip(examples, predictions, strict=True):
                tags = predicted or ["_"] * len(example.texts)
                file.writelines(f"{word}\t{tag}\n" for word, tag in zip(example.texts, tags, strict=True))
                file.write("\n" if example.texts else "# no words\n\n")
