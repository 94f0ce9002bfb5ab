"""Pairing datasets with the tokenizer that made them. docs/formats.md says what a dataset records of it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from megabpdec.data.indexed_dataset import IndexedDataset, spread_subset
from megabpdec.data.tokenizer import ROLES, Tokenizer, load_tokenizer, load_tokenizer_as_before
from megabpdec.errors import UserError

log = logging.getLogger(__name__)

TokenizerEntry = Mapping[str, Any]  # `tokenizer` in PREFIX.json


def tokenizer_for(name: str, entries: Sequence[TokenizerEntry], stored: Tokenizer | None) -> Tokenizer:
    """The tokenizer `name`, read as it was when the datasets with these entries were made.

    `stored` is a resumed run's own copy, which is returned if `name` means the same, or did when the run began.
    """
    has_rules = bool(entries) and all("rules" in entry for entry in entries)
    if stored and not has_rules:
        return _tokenizer_of_old_run(name, stored)
    current = load_tokenizer(name)
    if stored:
        return current if difference(stored, current) or stored.rules != current.rules else stored

    earlier = None if has_rules or not entries else load_tokenizer_as_before(name)
    if not earlier or (earlier.fingerprint, earlier.rules) == (current.fingerprint, current.rules):
        return current
    if any(entry["fingerprint"] != earlier.fingerprint for entry in entries):
        return current  # which `check_tokenizer` will judge
    log.warning(
        f"The data was made by an earlier release, which read the tokenizer {name} by other rules. This run keeps to "
        "those, so that the model's tokenizer fits its data. For today's rules, preprocess the text again."
    )
    return earlier


def _tokenizer_of_old_run(name: str, stored: Tokenizer) -> Tokenizer:
    """`stored`, unless `name` is another tokenizer both by today's reading and by the earlier one."""
    try:
        current = load_tokenizer(name)
    except UserError as error:
        log.warning("%s The run goes on with its own copy of the tokenizer.", error)
        return stored
    if difference(stored, current) and difference(stored, load_tokenizer_as_before(name) or current):
        return current
    return stored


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


def warn_of_spelt_out_tokens(datasets: Sequence[IndexedDataset], tokenizer: Tokenizer) -> None:
    """The releases that recorded no `rules` read every special token in a text as text."""
    own = [token.content for token in tokenizer.own_tokens if token.special]
    older = [each for each in datasets if "tokenizer" in each.metadata and "rules" not in each.metadata["tokenizer"]]
    if own and older:
        log.warning(
            f"{older[0].prefix} was made by an earlier release, which spelt out special tokens such as {own[0]}. "
            "If its text has them, preprocess it again, or the model won't learn their ids."
        )


def merged_entry(entries: Mapping[str, TokenizerEntry]) -> TokenizerEntry:
    """The entry for a merge of datasets, given each one's entry by its name. It is empty for another tool's."""
    with_rules = [(name, entry) for name, entry in entries.items() if "rules" in entry]
    for key, compared in (("fingerprint", list(entries.items())), ("rules", with_rules)):
        for name, entry in compared[1:]:
            if entry.get(key) != compared[0][1].get(key):
                raise UserError(
                    f"{compared[0][0]} was made with {_describe(compared[0][1], key)}, but {name} with "
                    f"{_describe(entry, key)}. Use one tokenizer for both."
                )
    if 0 < len(with_rules) < len(entries):
        older = next(name for name, entry in entries.items() if "rules" not in entry)
        log.warning("%s was made by an earlier release, so its tokenizer's rules can't be compared in full.", older)
        return entries[older]
    return next(iter(entries.values()))


def _describe(entry: TokenizerEntry, key: str) -> str:
    return f"{entry['name']} ({key} {entry[key]})" if entry else "an unrecorded tokenizer"
