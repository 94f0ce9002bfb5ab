"""The model card. It names no paths or datasets, since it is meant to be published."""

from megabpdec import __version__
from megabpdec.checkpoint.format import Record
from megabpdec.convert.measure import Measured
from megabpdec.convert.stock_config import WITH_PAIR_HEAD, stock_class

HEADER = """---
library_name: transformers
pipeline_tag: {task}
tags: [megabpdec]
---

# {title}

A stock `{stock_class}` with {shape.layers} layers of width {shape.hidden} and a vocabulary of \
{shape.vocab_size:,}. MegaBPDec {version} trained it for {progress.step:,} steps, on {progress.tokens:,} tokens \
in rows of {seq_len}."""

USAGE = """## Use

Fine-tune it like any other encoder. To fill in masks:

```python
from transformers import AutoModelForMaskedLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER)
model = AutoModelForMaskedLM.from_pretrained(FOLDER)
inputs = tokenizer(f"The {{tokenizer.mask_token}} is open.", return_tensors="pt")
is_mask = inputs.input_ids == tokenizer.mask_token_id
{hiding}print(tokenizer.decode(model(**inputs).logits[is_mask].argmax(-1)))
```"""

GENERATING = """## Use

```python
from transformers import AutoModelFor{form}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER)
model = AutoModelFor{form}.from_pretrained(FOLDER)
print(tokenizer.decode(model.generate(**tokenizer("{prompt}", return_tensors="pt"), max_new_tokens=20)[0]))
```"""


def model_card(record: Record, measured: Measured | None) -> str:
    config, architecture = record.config, record.architecture
    hides = config.objective.hide != "none" and any(m.kind == "mlm" for m in config.objective.members.values())
    is_bpdec = architecture.decoder_kind == "bpdec" and architecture.decoder_layers
    title = "Encoder" if not config.objective.is_masked_lm else "BPDec encoder" if is_bpdec else "Masked-LM encoder"
    header = _header(record, title, stock_class(architecture), "fill-mask")
    usage = USAGE.format(hiding="inputs.attention_mask[is_mask] = 0  # as in pretraining\n" if hides else "")

    notes = []
    if hides:
        notes.append(
            "In pretraining the encoder never attended to `[MASK]` keys. Stock `transformers` does attend to them, "
            "unless it is given `attention_mask=0` there. Text without masks is not affected."
        )
    sections = [header, usage, *_what_to_know(record, [*left_behind(record), *notes], drops_decoder=True)]
    return "\n\n".join([*sections, *[_losses(measured)] * config.objective.is_masked_lm]) + "\n"


def generative_card(record: Record, loaded_by: str, form: str) -> str:
    is_causal, members = form == "CausalLM", record.config.objective.members
    has_gaps = any(member.kind == "span" for member in members.values())
    header = _header(record, "Causal language model" if is_causal else "Encoder-decoder", loaded_by, "text-generation")
    usage = GENERATING.format(form=form, prompt="The <extra_id_0> is open." if has_gaps else "The door is")
    notes = [
        f"For its objective `{name}`, an input opens with `{member.mode_token}` in place of the usual first token."
        for name, member in members.items()
        if member.mode_token
    ]
    return "\n\n".join([header, usage, *_what_to_know(record, notes, drops_decoder=is_causal)]) + "\n"


def left_behind(record: Record) -> list[str]:
    """What the run computed that a masked-LM class doesn't."""
    config, notes = record.config, []
    if not config.objective.is_masked_lm:
        kinds = dict.fromkeys(member.kind for member in config.objective.members.values())
        notes.append(
            f"Only the encoder and its head are exported, in a masked-LM class that attends both ways. The run's "
            f"objective was {' and '.join(kinds)}, so fine-tune the model before relying on it to fill in masks."
        )
    if record.architecture.has_pair_head and record.architecture.export_as not in WITH_PAIR_HEAD:
        notes.append(f"This stock class has no {config.objective.pair.upper()} classifier, so that is left out.")
    return notes


def _header(record: Record, title: str, loaded_by: str, task: str) -> str:
    facts = {"shape": record.architecture, "progress": record.progress, "seq_len": record.config.data.seq_len}
    return HEADER.format(title=title, stock_class=loaded_by, task=task, version=__version__, **facts)


def _what_to_know(record: Record, notes: list[str], drops_decoder: bool) -> list[str]:
    config, architecture = record.config, record.architecture
    if config.model.init_from:
        notes.append("This run continued from an earlier model's weights, whose training isn't counted above.")
    if architecture.decoder_layers and drops_decoder:
        extent = "mostly" if config.decoder.mix > 0.5 else "partly"
        notes.append(
            f"The head was trained {extent} on the decoder's output ({config.decoder.mix:.0%}). That "
            f"{architecture.decoder_layers}-layer decoder served only pretraining, so here the head reads the "
            "encoder's output, and the loss can differ from the one in the training log."
        )
    if config.data.seq_len < architecture.max_positions:
        notes.append(
            f"The model accepts {architecture.max_positions} tokens, but this run trained only the first "
            f"{config.data.seq_len} positions."
        )
    return ["## What to know\n\n" + "\n".join(f"- {note}" for note in notes)] if notes else []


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
