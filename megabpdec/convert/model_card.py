"""The model card. It names no paths or datasets, since it is meant to be published."""

import re

from megabpdec import __version__
from megabpdec.checkpoint.format import CheckpointMetadata
from megabpdec.convert.hf.config import WITH_PAIR_HEAD
from megabpdec.convert.hf.sentence_modules import module_classes
from megabpdec.convert.pretrained import Card, Pretrained, read_card
from megabpdec.convert.verify import Measured

HEADER = """# {title}

A stock {loaded_by} with {shape.layers} layers of width {shape.hidden} and a vocabulary of \
{shape.vocab_size:,}. {trainer} trained it for {progress.step:,} steps, on {progress.tokens:,} tokens \
in rows of {seq_len}."""

FILLING = """## Use

Fine-tune it like any other encoder, or fill in masks:

```python
from transformers import pipeline

fill = pipeline("fill-mask", model=FOLDER)
print(fill(f"The {fill.tokenizer.mask_token} is open.")[0]["token_str"])
```"""

FEATURES = """## Use

Fine-tune it like any other encoder, or take its features:

```python
from transformers import AutoModel, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER)
model = AutoModel.from_pretrained(FOLDER)
print(model(**tokenizer("The door is open.", return_tensors="pt")).last_hidden_state.shape)
```"""

GENERATING = """## Use

```python
from transformers import AutoModelFor{form}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER)
model = AutoModelFor{form}.from_pretrained(FOLDER)
print(tokenizer.decode(model.generate(**tokenizer("{prompt}", return_tensors="pt"), max_new_tokens=20)[0]))
```"""

HANDING_OVER = "To mend that, see docs/continuing.md#handing-over-later in MegaBPDec."


def encoder_card(model: Pretrained, record: CheckpointMetadata, loaded_by: str, measured: Measured | None) -> Card:
    architecture, is_masked_lm = record.architecture, record.config.objective.is_masked_lm
    is_bpdec = architecture.decoder_kind == "bpdec" and architecture.decoder_layers
    title = "Encoder" if not is_masked_lm else "BPDec encoder" if is_bpdec else "Masked-LM encoder"
    task, usage = ("fill-mask", FILLING) if is_masked_lm and record.is_handed_over else ("feature-extraction", FEATURES)
    notes = encoder_notes(record)
    if modules := module_classes(model.provenance.modules):
        notes.append(
            f"The base model's sentence-transformers settings and modules ({', '.join(modules)}) are kept as they "
            "were. This run didn't train for sentence embeddings, so fine-tune for them again."
        )
    sections = [_header(record, title, loaded_by), usage, *_what_to_know(model, record, notes)]
    return _card(task, [*sections, _losses(measured)] if is_masked_lm else sections)


def generative_card(model: Pretrained, record: CheckpointMetadata, loaded_by: str, form: str) -> Card:
    members = record.config.objective.members
    has_gaps = any(member.kind == "span" for member in members.values())
    header = _header(record, "Causal language model" if form == "CausalLM" else "Encoder-decoder", loaded_by)
    usage = GENERATING.format(form=form, prompt="The <extra_id_0> is open." if has_gaps else "The door is")
    notes = generative_notes(record) + [
        f"For its objective {_code(name)}, an input opens with {_code(member.mode_token)} in place of the usual "
        "first token."
        for name, member in members.items()
        if member.mode_token
    ]
    return _card("text-generation", [header, usage, *_what_to_know(model, record, notes)])


def converted_card(model: Pretrained, loaded_by: str) -> Card:
    """For an import or a Megatron checkpoint. The weights are the source's, so what its card says of them stays."""
    if model.checkpoint:
        record = model.checkpoint.record
        sections = [_header(record, "Encoder", loaded_by), *_what_to_know(model, record, encoder_notes(record))]
        return Card({"tags": ["megabpdec"]}, "\n\n".join(sections))
    source = read_card(model.stock_folder) if model.stock_folder else Card({}, "")
    metadata = {key: value for key, value in source.metadata.items() if key == "language"}
    if model.provenance.modules:
        metadata["library_name"] = "sentence-transformers"
    if source.metadata.get("pipeline_tag") in ("feature-extraction", "sentence-similarity", "fill-mask"):
        metadata["pipeline_tag"] = source.metadata["pipeline_tag"]
    origin = f" from {_code(model.provenance.name)}" if model.provenance.name else ""
    opening = f"> MegaBPDec {__version__} converted this model{origin} to {_code(loaded_by)}, with no fine-tuned head."
    is_quoted = source.body and not (model.stock_folder and (model.stock_folder / "finetune.json").is_file())
    body = f"{opening} The source's card follows.\n\n{source.body}" if is_quoted else opening
    return Card(metadata | {"tags": ["megabpdec"]}, body)


def encoder_notes(record: CheckpointMetadata) -> list[str]:
    """Where a masked-LM class differs from what the run computed."""
    config, notes = record.config, []
    if not config.objective.is_masked_lm:
        kinds = dict.fromkeys(member.kind for member in config.objective.members.values())
        notes.append(
            f"Only the encoder and its head are exported, in a masked-LM class that attends both ways. The run's "
            f"objective was {' and '.join(kinds)}, so fine-tune the model before relying on it to fill in masks."
        )
    elif not record.is_handed_over:
        notes.append(
            f"These weights are for fine-tuning and features. They weren't handed over: {_as_trained(record)}, so "
            f"fill-mask is worse in stock tools than it was in training. {HANDING_OVER}"
        )
    if record.architecture.has_pair_head and record.architecture.export_as not in WITH_PAIR_HEAD:
        notes.append(f"This stock class has no {config.objective.pair.upper()} classifier, so that is left out.")
    return notes


def generative_notes(record: CheckpointMetadata) -> list[str]:
    if record.is_handed_over:
        return []
    return [f"These weights weren't handed over: {_as_trained(record)}, so they predict worse here. {HANDING_OVER}"]


def _as_trained(record: CheckpointMetadata) -> str:
    config, ways = record.config, []
    if config.objective.hides_keys:
        ways.append("this run hid mask tokens from the encoder")
    if config.decoder.layers and config.decoder.mix:
        ways.append("the head read a decoder, which is left out")
    return " and ".join(ways)


def _card(task: str, sections: list[str]) -> Card:
    return Card({"library_name": "transformers", "pipeline_tag": task, "tags": ["megabpdec"]}, "\n\n".join(sections))


def _header(record: CheckpointMetadata, title: str, loaded_by: str) -> str:
    facts = {"shape": record.architecture, "progress": record.progress, "seq_len": record.config.data.seq_len}
    return HEADER.format(
        title=title, loaded_by=_code(loaded_by), trainer=f"MegaBPDec {record.release}".strip(), **facts
    )


def _what_to_know(model: Pretrained, record: CheckpointMetadata, notes: list[str]) -> list[str]:
    if record.config.model.init_from:
        notes = [_lineage(model), *notes]
    if model.trained_length < model.architecture.max_positions:
        notes.append(
            f"The tokenizer's limit is {model.trained_length:,} tokens, the longest input that the model is known to "
            f"have been trained on. It has room for {model.architecture.max_positions:,}."
        )
    return ["## What to know\n\n" + "\n".join(f"- {note}" for note in notes)] if notes else []


def _lineage(model: Pretrained) -> str:
    source, opening = model.provenance, "This run continued from earlier weights, whose training isn't counted above."
    if not source.name:
        return opening
    bases = " and ".join(_code(base) for base in source.base_models if base != source.name)
    stated = source.license.get("license_name") or source.license.get("license", [])
    licenses = " and ".join(map(_code, [stated] if isinstance(stated, str) else stated))
    return f"{opening} The base model is {_code(source.name)}{f', which derives from {bases}' if bases else ''}. " + (
        f"Its licence is {licenses}." if licenses else "No licence is recorded for it."
    )


def _code(text: str) -> str:
    """A span in which nothing is read as Markdown or HTML."""
    line, fence = " ".join(text.split()), "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {line} {fence}" if "`" in text else f"`{line}`"


def _losses(measured: Measured | None) -> str:
    if measured is None:
        return "## Loss\n\nNot measured: no masked text from the run was at hand when this was exported."
    data = "held-out text" if measured.is_held_out else "training text (the run had no held-out text)"
    rows = {"attended (the default)": measured.attended, "hidden (`attention_mask=0`)": measured.hidden}
    return "\n".join(
        [
            f"## Loss\n\nOf these files, in stock `transformers`, on {measured.targets:,} targets in {data}.\n",
            "| `[MASK]` keys | Loss on all targets | Loss at `[MASK]` | Accuracy at `[MASK]` |",
            "|---|---|---|---|",
            *(f"| {name} | {s.loss:.3f} | {s.mask_loss:.3f} | {s.mask_accuracy:.1%} |" for name, s in rows.items()),
        ]
    )
