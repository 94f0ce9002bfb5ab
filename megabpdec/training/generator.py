"""The weights that replaced-token detection starts from when it continues a model, with or without its generator."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from megabpdec.config import Config
from megabpdec.config.loading import as_override
from megabpdec.convert.pretrained import Pretrained
from megabpdec.convert.sources import exported_generator, open_model
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.detection import GENERATOR, generator_seed
from megabpdec.model.init import Weights, random_weights, shapes, with_fresh_decoder
from megabpdec.model.model import EMBEDDING_TABLES
from megabpdec.utils.logging import counted

log = logging.getLogger(__name__)

RECIPE = (
    "generator.sharing",
    "objective.discriminator_weight",
    "objective.mask_share",
    "objective.hide",
    "decoder.kind",
    "decoder.layers",
)


def with_generator(source: Pretrained, config: Config, dist_ctx: DistContext) -> Pretrained:
    """`source` with the generator that this run continues, if any: `generator.init_from`, or else its own."""
    encoder = source.architecture
    if not config.objective.detects or config.model.grow:
        return replace(source, architecture=replace(encoder, generator=None))
    with dist_ctx.one_rank_per_node_first():
        name = config.generator.init_from or exported_generator(source)
        if not name:
            if source.checkpoint and encoder.generator:
                _warn_of_other_recipe(source.name, source.checkpoint.metadata.config, config)
            return source
        try:
            generator = open_model(name)
        except UserError as error:
            raise UserError(f"generator.init_from can't be used. {error}") from None
    log.info("The generator starts from %s.", name)
    generator = generator.generator() if generator.architecture.generator else generator
    if not generator.has_head:
        raise UserError(f"generator.init_from={name} has no masked-LM head, so it can't generate tokens.")
    if source.tokenizer and generator.tokenizer and source.tokenizer.fingerprint != generator.tokenizer.fingerprint:
        raise UserError(f"generator.init_from={name} has another tokenizer than {source.name}.")
    ours, theirs = (_table_shapes(model.architecture) for model in (source, generator))
    if ours != theirs or encoder.position_offset != generator.architecture.position_offset:
        raise UserError(
            f"generator.init_from={name} can't share its embeddings with {source.name}: its tables are {theirs}, and "
            f"that model's are {ours}. Leave it out, to start a new generator."
        )

    def read(name: str) -> Tensor:
        return generator.read(name.removeprefix(GENERATOR)) if name.startswith(GENERATOR) else source.read(name)

    return replace(source, architecture=replace(encoder, generator=generator.architecture.encoder_only()), read=read)


def _warn_of_other_recipe(name: str, earlier: Config, config: Config) -> None:
    """As for any later run, the recipe is this config's. But a generator's is easily taken for a part of the model."""
    before, now = earlier.flat(), config.flat()
    restoring = [as_override(setting, before[setting]) for setting in RECIPE if before[setting] != now[setting]]
    if earlier.decoder.layers and not (config.run.start_phase or "decoder" in config.model.init_with):
        restoring.append("model.init_with=decoder")
    if restoring:
        log.warning("%s was trained otherwise. To go on as it did, set %s.", name, " ".join(restoring))


def _table_shapes(architecture: Architecture) -> dict[str, list[int]]:
    found = shapes(architecture.encoder_only())
    return {table.split(".")[1]: list(found[table]) for table in EMBEDDING_TABLES if table in found}


def new_generator(source: Pretrained, generator: Architecture, seed: int) -> Weights:
    """For a model that has none. It takes whatever fits from that model, so that its samples are soon plausible."""
    is_as_wide = generator.hidden == source.architecture.hidden
    usable = {name for name in source.encoder_names() if is_as_wide or name in EMBEDDING_TABLES}
    start = "embeddings, with random layers, since it is of another width"
    if is_as_wide:
        layers = counted(min(generator.layers, source.architecture.layers), "layer")
        start = f"embeddings and first {layers}, with {'its' if source.has_head else 'a random'} masked-LM head"
    log.info("There is no generator to continue, so a new one starts from %s: its %s.", source.name, start)
    fresh = random_weights(generator, generator_seed(seed))
    return with_fresh_decoder(
        lambda name: source.read(name) if name in usable else fresh(name), generator, generator_seed(seed)
    )


def check_tables_agree(source: Pretrained, architecture: Architecture) -> None:
    """Plain sharing leaves one set of tables, which is the discriminator's."""
    if architecture.stops_gradient:
        return
    tables = [table for table in EMBEDDING_TABLES if GENERATOR + table in shapes(architecture)]
    if not all(torch.equal(source.read(table), source.read(GENERATOR + table)) for table in tables):
        log.warning(
            "The generator's embeddings are replaced by those of %s. generator.sharing=gdes would keep both.",
            source.name,
        )
