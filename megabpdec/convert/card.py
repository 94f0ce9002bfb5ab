"""The model card. It names no paths or datasets, since it is meant to be published."""

from megabpdec import __version__
from megabpdec.checkpoint.format import Record
from megabpdec.convert.measure import Measured
from megabpdec.convert.stock_config import CLASSES

HEADER = """---
library_name: transformers
pipeline_tag: fill-mask
tags: [megabpdec]
---

# {method} encoder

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


def model_card(record: Record, measured: Measured | None) -> str:
    config, architecture = record.config, record.architecture
    hides = config.objective.hide != "none"
    header = HEADER.format(
        method="BPDec" if architecture.decoder_layers else "Masked-LM",
        stock_class=CLASSES[architecture.export_as],
        shape=architecture,
        version=__version__,
        progress=record.progress,
        seq_len=config.data.seq_len,
    )
    usage = USAGE.format(hiding="inputs.attention_mask[is_mask] = 0  # as in pretraining\n" if hides else "")

    notes = []
    if config.model.init_from:
        notes.append("This run continued from an earlier model's weights, whose training isn't counted above.")
    if hides:
        notes.append(
            "In pretraining the encoder never attended to `[MASK]` keys. Stock `transformers` does attend to them, "
            "unless it is given `attention_mask=0` there. Text without masks is not affected."
        )
    if architecture.decoder_layers:
        extent = "mostly" if config.decoder.mix > 0.5 else "partly"
        notes.append(
            f"The MLM head was trained {extent} on the decoder's output ({config.decoder.mix:.0%}). That "
            f"{architecture.decoder_layers}-layer decoder served only pretraining, so here the head reads the "
            "encoder's output, and the loss can differ from the one in the training log."
        )
    if config.data.seq_len < architecture.max_positions:
        notes.append(
            f"The model accepts {architecture.max_positions} tokens, but this run trained only the first "
            f"{config.data.seq_len} positions."
        )
    notes_section = ["## What to know\n\n" + "\n".join(f"- {note}" for note in notes)] if notes else []
    return "\n\n".join([header, usage, *notes_section, _losses(measured)]) + "\n"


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
