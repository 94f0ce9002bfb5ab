"""Checking that datasets and runs share a tokenizer. docs/formats.md says what a dataset records of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from megabpdec.data.indexed_dataset import IndexedDataset, spread_subset
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.data.tokenizer_formats import ROLES
from megabpdec.errors import UserError

TokenizerEntry = Mapping[str, Any]  # `tokenizer` in PREFIX.json


def difference(before: Tokenizer, now: Tokenizer) -> str | None:
    """What would change a run's samples: the vocabulary, or which ids are special."""
    if before.fingerprint != now.fingerprint:
        return f"its fingerprint was {before.fingerprint}, now {now.fingerprint}"
    for role in ROLES:
        if before.roles.get(role) != now.roles.get(role):
            return f"its {role} was {before.roles.get(role)}, now {now.roles.get(role)}"
    changed = sorted(before.special_ids ^ now.special_ids)
    return f"whether {now.backend.id_to_token(changed[0])} is a special token has changed" if changed else None


def check_tokenizer(datasets: Sequence[IndexedDataset], tokenizer: Tokenizer) -> None:
    """Refuses a dataset that another tokenizer made."""
    for dataset in datasets:
        if "tokenizer" in dataset.metadata:
            _check_entry(dataset, tokenizer)
        max_id = int(spread_subset(dataset.tokens).max())
        if max_id >= tokenizer.vocab_size:
            raise UserError(
                f"The dataset {dataset.prefix} holds the id {max_id:,}, but the tokenizer {tokenizer.name} has "
                f"{tokenizer.vocab_size:,} tokens. Set data.tokenizer to the one that the dataset was made with."
            )


def _check_entry(dataset: IndexedDataset, tokenizer: Tokenizer) -> None:
    entry = dataset.metadata["tokenizer"]
    if entry["fingerprint"] != tokenizer.fingerprint:
        then, now = f"fingerprint {entry['fingerprint']}", tokenizer.fingerprint
    elif "rules" in entry and entry["rules"] != tokenizer.rules:
        then, now = f"rules {entry['rules']}", f"{tokenizer.rules}, which split some text differently"
    else:
        return
    if entry["name"] == tokenizer.name:
        remedy = "Its files have changed, or an earlier release read them differently. Preprocess the text again."
    else:
        remedy = "Set data.tokenizer to the first, or preprocess the text again."
    raise UserError(
        f"The dataset {dataset.prefix} was made with the tokenizer {entry['name']} ({then}), "
        f"but this run uses {tokenizer.name} ({now}). {remedy}"
    )


def merged_entry(entries: Mapping[str, TokenizerEntry]) -> TokenizerEntry:
    """The entry for a merge of datasets, given each one's entry by its name. It is empty for another tool's."""
    (first_name, first), *others = sorted(entries.items(), key=lambda item: "rules" not in item[1])
    for name, entry in others:
        for key in ("fingerprint", "rules") if "rules" in entry else ("fingerprint",):
            if entry.get(key) != first.get(key):
                raise UserError(
                    f"{first_name} was made with {_describe(first, key)}, but {name} with {_describe(entry, key)}. "
                    "Use one tokenizer for both."
                )
    return min(entries.values(), key=lambda entry: "rules" in entry)  # it has `rules` only if every part does


def _describe(entry: TokenizerEntry, key: str) -> str:
    return f"{entry['name']} ({key} {entry[key]})" if entry else "an unrecorded tokenizer"
