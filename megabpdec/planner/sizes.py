"""A config's architecture, found without its data where that can be done."""

from dataclasses import replace

from megabpdec.config import Config
from megabpdec.data.corpus import recorded_tokenizer
from megabpdec.data.tokenizer import load_tokenizer
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture, continued_architecture, new_architecture
from megabpdec.parallel.world import World

USUAL_VOCABULARY = {"roberta": 50_265, "xlm-roberta": 250_002, "modernbert": 50_368}
BERT_VOCABULARY = 30_522
MOST_BLOCKS, MOST_WIDTH = 200, 1 << 20


def architecture_of(config: Config, vocab_size: int | None, advice: str = "") -> tuple[Architecture, str]:
    """With where its vocabulary's size came from. `advice` is for when the tokenizer can't be found."""
    model, data = config.model, config.data
    if model.init_from:
        from megabpdec.convert.sources import open_source  # it brings every format's reader

        source = open_source(config, World()).architecture  # type: ignore[union-attr]
        source = replace(source, max_positions=max(model.max_positions or 0, source.max_positions))
        architecture = continued_architecture(config, source, model.init_from)
    else:
        architecture = new_architecture(config, BERT_VOCABULARY, pad_id=1)
    _check_limits(architecture)

    if vocab_size:
        origin = "from --vocab-size"
    elif model.init_from and not model.new_tokenizer:
        vocab_size, origin = architecture.vocab_size, f"from {model.init_from}"
    elif data.tokenizer or data.train:
        try:
            name = data.tokenizer or recorded_tokenizer(data)
            vocab_size, origin = load_tokenizer(name).vocab_size, f"from {name}"
        except UserError as error:
            raise UserError(f"{error}{advice}") from None
    else:
        vocab_size, origin = USUAL_VOCABULARY.get(architecture.export_as, BERT_VOCABULARY), "assumed; see --vocab-size"
    return replace(architecture, vocab_size=vocab_size), origin


def _check_limits(architecture: Architecture) -> None:
    if architecture.layers + architecture.decoder_layers > MOST_BLOCKS:
        raise UserError(f"The planner takes at most {MOST_BLOCKS} layers. Lower model.layers or decoder.layers.")
    for key in ("hidden", "mlp", "max_positions"):
        if getattr(architecture, key) > MOST_WIDTH:
            raise UserError(f"The planner takes a model.{key} of at most {MOST_WIDTH:,}. Lower it.")
