"""The text of an exported model's card (README.md). It is meant to be published, so it names no paths or datasets."""

import re
from dataclasses import replace

from megabpdec import __version__
from megabpdec.checkpoint.format import CheckpointMetadata
from megabpdec.config import Config
from megabpdec.config.phases import phases_of
from megabpdec.convert.hf.extra_heads import DETECTOR_FILE, LM_HEAD_FILE, discriminator_class_of
from megabpdec.convert.hf.fit import hf_class_of
from megabpdec.convert.hf.model import GenerativeTask
from megabpdec.convert.pretrained import ModelCard, Pretrained, read_card
from megabpdec.convert.verify import ExportLosses
from megabpdec.data.hf_folder import MODULE_LIST
from megabpdec.model.decoders import decoder_of

FILL_MASK_USAGE = """Fine-tune it like any other encoder, or fill in masks:

```python
from transformers import pipeline

fill = pipeline("fill-mask", model=FOLDER)
print(fill(f"The {fill.tokenizer.mask_token} is open.")[0]["token_str"])
```"""

AUTO_MODEL_USAGE = """```python
from transformers import {auto_class}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER)
model = {auto_class}.from_pretrained(FOLDER)
inputs = tokenizer("{prompt}", return_tensors="pt")
print({result})
```"""
DETECTION_USAGE = (
    "Fine-tune it like any other encoder, or ask which tokens seem replaced:\n\n"
    + AUTO_MODEL_USAGE.format(
        auto_class="AutoModelForPreTraining", prompt="The door is eaten.", result="model(**inputs).logits > 0"
    )
)
HANDOVER_ADVICE = "To fix that with a few more steps, see docs/continuing.md#handing-over-later in MegaBPDec."


def encoder_card(
    model: Pretrained, metadata: CheckpointMetadata, class_name: str, losses: ExportLosses | None
) -> ModelCard:
    architecture, is_masked_lm = metadata.architecture, metadata.config.objective.is_masked_lm
    trained = [record.architecture for record in metadata.phases] or [architecture]
    is_bpdec = any(each.decoder_layers > 0 and decoder_of(each).unmasks_gradually for each in trained)
    title, pipeline, usage = "Encoder", "feature-extraction", _features_usage(model, class_name)
    if architecture.generator:
        title, usage = "Discriminator", DETECTION_USAGE if discriminator_class_of(model) else usage
    if is_masked_lm:
        title = "BPDec encoder" if is_bpdec else "Masked-LM encoder"
        if hf_class_of(architecture).has_masked_lm and not _no_handover(model):
            pipeline, usage = "fill-mask", FILL_MASK_USAGE
    notes = encoder_notes(model)
    modules = [m["type"].rpartition(".")[2] for m in model.provenance.modules.get(MODULE_LIST, ()) if m["path"]]
    if modules:
        notes.append(
            f"The base model's sentence-transformers settings and modules ({', '.join(modules)}) are unchanged. "
            "This run didn't train sentence embeddings, so fine-tune the model for them again."
        )
    body = _run_card(model, title, class_name, notes, usage)
    if is_masked_lm:
        body += f"\n\n## Loss\n\n{_loss_table(losses)}"
    return ModelCard({"library_name": "transformers", "pipeline_tag": pipeline, "tags": ["megabpdec"]}, body)


def _features_usage(model: Pretrained, class_name: str) -> str:
    auto_class = "AutoModel" if hf_class_of(model.architecture).has_masked_lm else class_name  # T5's has a decoder
    result = "model(**inputs).last_hidden_state.shape"
    code = AUTO_MODEL_USAGE.format(auto_class=auto_class, prompt="The door is open.", result=result)
    return f"Fine-tune it like any other encoder, or use it to extract features:\n\n{code}"


def generator_card(generator: Pretrained, discriminator: Pretrained, class_name: str) -> ModelCard:
    notes = [
        "It was trained as a masked LM, to propose the tokens that the discriminator in the folder above detects. "
        "That model is the one to fine-tune. To continue both in MegaBPDec, name this one in `generator.init_from`.",
        *generator_notes(discriminator),
    ]
    of_run = replace(discriminator, architecture=generator.architecture)
    return ModelCard(
        {"library_name": "transformers", "tags": ["megabpdec"]}, _run_card(of_run, "Generator", class_name, notes)
    )


def generator_notes(discriminator: Pretrained) -> list[str]:
    assert discriminator.checkpoint
    in_training = _differences_in_training(discriminator.checkpoint.metadata.config)
    return [f"The generator predicts worse here than in training, where {in_training}."] if in_training else []


def generative_card(
    model: Pretrained, metadata: CheckpointMetadata, class_name: str, task: GenerativeTask
) -> ModelCard:
    components = metadata.config.objective.components
    fills_spans = any(component.kind == "span" for component in components.values())
    prompt = "The <extra_id_0> is open." if fills_spans else "The door is"
    result = "tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0])"
    usage = AUTO_MODEL_USAGE.format(auto_class=f"AutoModelFor{task}", prompt=prompt, result=result)
    notes = generative_notes(model) + [
        f"To use the objective {_code(name)}, start the input with {_code(component.mode_token)} instead of the "
        "usual first token."
        for name, component in components.items()
        if component.mode_token
    ]
    title = "Causal language model" if task == "CausalLM" else "Encoder-decoder"
    body = _run_card(model, title, class_name, notes, usage)
    return ModelCard({"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["megabpdec"]}, body)


def converted_card(model: Pretrained, class_name: str) -> ModelCard:
    """The card of an import or a Megatron export. The weights are unchanged, so a source's card is quoted."""
    if model.checkpoint:
        notes = encoder_notes(model)
        return ModelCard({"tags": ["megabpdec"]}, _run_card(model, "Encoder", class_name, notes))
    source = read_card(model.hf_folder.root) if model.hf_folder else ModelCard({}, "")
    front_matter = {key: value for key, value in source.metadata.items() if key == "language"}
    if model.provenance.modules:
        front_matter["library_name"] = "sentence-transformers"
    if source.metadata.get("pipeline_tag") in ("feature-extraction", "sentence-similarity", "fill-mask"):
        front_matter["pipeline_tag"] = source.metadata["pipeline_tag"]
    origin = f" from {_code(model.provenance.name)}" if model.provenance.name else ""
    body = f"> MegaBPDec {__version__} converted this model{origin} to {_code(class_name)}"
    body += "." if class_name == hf_class_of(model.architecture).seq2seq_class else ", with no fine-tuned head."
    describes_task_head = model.hf_folder and model.hf_folder.find("finetune.json")
    if source.body and not describes_task_head:
        body += f" The source's card follows.\n\n{source.body}"
    return ModelCard(front_matter | {"tags": ["megabpdec"]}, body)


def encoder_notes(model: Pretrained) -> list[str]:
    """Warnings about how the exported masked-LM class differs from what the run trained."""
    assert model.checkpoint
    config, architecture, notes = model.checkpoint.metadata.config, model.architecture, []
    if architecture.generator:
        notes.append("This is the discriminator of replaced-token detection. It has no masked-LM head.")
        if not discriminator_class_of(model):
            notes.append(f"`transformers` has no class for its detection head, which is kept in `{DETECTOR_FILE}`.")
    elif not config.objective.is_masked_lm:
        kinds = dict.fromkeys(component.kind for component in config.objective.components.values())
        notes.append(
            f"Only the encoder and its head are exported, as a masked LM with bidirectional attention. The run's "
            f"objective was {' and '.join(kinds)}, so fine-tune the model before relying on it to fill in masks."
        )
    elif _no_handover(model):
        notes.append(
            f"{_no_handover(model)} They are fine for fine-tuning and features, but fill-mask is worse than it was "
            f"in training. {HANDOVER_ADVICE}"
        )
    if model.has_head and not hf_class_of(architecture).has_masked_lm:
        notes.append(f"`transformers` has no class for its masked-LM head, which is kept in `{LM_HEAD_FILE}`.")
    if architecture.has_pair_head and not hf_class_of(architecture).has_tensor("pair.classifier.weight"):
        notes.append(f"The exported class has no {config.objective.pair.upper()} classifier, so the run's is left out.")
    return notes


def generative_notes(model: Pretrained) -> list[str]:
    if not _no_handover(model):
        return []
    return [f"{_no_handover(model)} So they predict worse than they did in training. {HANDOVER_ADVICE}"]


def _no_handover(model: Pretrained) -> str:
    """What the weights have missed if they, or any that they are the mean of, weren't handed over. Else nothing."""
    assert model.checkpoint
    missed = [each.metadata for each in model.averaged or [model.checkpoint] if not each.metadata.is_handed_over]
    if not missed:
        return ""
    in_training = _differences_in_training(missed[-1].config)
    steps = _steps([metadata.progress.step for metadata in missed])
    weights = f"The weights of {steps} in this average" if model.averaged else "These weights"
    return f"{weights} weren't handed over, that is, trained as they run here. In training, {in_training}."


def _differences_in_training(config: Config) -> str:
    differences = []
    if config.objective.hides_keys:
        differences.append("the encoder didn't attend to mask tokens")
    if config.decoder.layers and config.decoder.mix:
        differences.append("the head read from a decoder that isn't part of this model")
    return " and ".join(differences)


def _steps(steps: list[int]) -> str:
    *others, last = map(str, steps)
    return f"steps {', '.join(others)} and {last}" if others else f"step {last}"


def _lengths(metadata: CheckpointMetadata) -> str:
    if not metadata.recipe.phases:
        return f" at a sequence length of {metadata.config.data.seq_len}"
    parts, left = [], metadata.progress.step
    for phase, record in zip(phases_of(metadata.recipe), metadata.phases, strict=False):
        parts.append(f"{min(left, record.steps):,} steps at a sequence length of {phase.config.data.seq_len}")
        left -= record.steps
    return f": {', then '.join(parts)}"


def _run_card(model: Pretrained, title: str, class_name: str, notes: list[str], usage: str = "") -> str:
    """The sections that every card of a run has: what was trained, how to use it, and what to know."""
    assert model.checkpoint
    metadata, shape = model.checkpoint.metadata, model.architecture
    trainer = f"MegaBPDec {metadata.release}".strip()
    summary = (
        f"This {_code(class_name)} has {shape.layers} layers, a hidden size of {shape.hidden} and a vocabulary of "
        f"{shape.vocab_size:,}. {trainer} trained it for {metadata.progress.step:,} steps, on "
        f"{metadata.progress.tokens:,} tokens{_lengths(metadata)}."
    )
    if class_name == hf_class_of(shape).seq2seq_class:
        summary += f" Its decoder has {shape.decoder_layers} more layers."
    if model.averaged:
        summary += f" Its weights are the mean of the checkpoints of {_steps(model.averaged_steps)}."
    if metadata.config.model.init_from:
        notes = [_lineage(model), *notes]
    if model.trained_length < shape.max_positions:
        notes.append(
            f"The tokenizer's limit is {model.trained_length:,} tokens, the longest input that the model is known to "
            f"have been trained on. The model has {shape.max_positions:,} positions."
        )
    sections = {f"# {title}": summary, "## Use": usage, "## What to know": "\n".join(f"- {note}" for note in notes)}
    return "\n\n".join(f"{heading}\n\n{text}" for heading, text in sections.items() if text)


def _lineage(model: Pretrained) -> str:
    assert model.checkpoint
    start = (
        "grew from a smaller model" if model.checkpoint.metadata.config.model.grow else "continued from earlier weights"
    )
    source, opening = model.provenance, f"This run {start}, whose training isn't counted above."
    if not source.name:
        return opening
    bases = " and ".join(_code(base) for base in source.base_models if base != source.name)
    stated = source.license.get("license_name") or source.license.get("license", [])
    licenses = " and ".join(map(_code, [stated] if isinstance(stated, str) else stated))
    derivation = f", which derives from {bases}" if bases else ""
    licence = f"Its licence is {licenses}." if licenses else "No licence is recorded for it."
    return f"{opening} The base model is {_code(source.name)}{derivation}. {licence}"


def _code(text: str) -> str:
    """`text` as inline code, so that nothing in it is read as Markdown or HTML."""
    line, fence = " ".join(text.split()), "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {line} {fence}" if "`" in text else f"`{line}`"


def _loss_table(losses: ExportLosses | None) -> str:
    if losses is None:
        return "Not measured: the run's data wasn't available, or had no masked tokens, when this was exported."
    data = "validation data" if losses.on_validation_data else "training data (the run had no validation data)"
    rows = {"attended to (the default)": losses.masks_attended, "hidden (`attention_mask=0`)": losses.masks_hidden}
    return (
        f"Measured with `transformers` from these files, on {losses.targets:,} targets of {data}.\n\n"
        "| `[MASK]` tokens are | Loss on all targets | Loss at `[MASK]` | Accuracy at `[MASK]` |\n|---|---|---|---|\n"
    ) + "\n".join(
        f"| {name} | {s.loss:.3f} | {s.mask_loss:.3f} | {s.mask_accuracy:.1%} |" for name, s in rows.items() if s
    )
