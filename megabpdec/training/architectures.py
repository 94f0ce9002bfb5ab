"""The architecture of each phase of a run. Phases share the encoder's weights, but not its theta or its decoder."""

from collections.abc import Sequence
from dataclasses import replace

from megabpdec.checkpoint.format import Checkpoint
from megabpdec.config import Config
from megabpdec.config.phases import PhaseConfig, in_phase
from megabpdec.config.schema import ModelConfig
from megabpdec.convert.hf.fit import check_exportable
from megabpdec.convert.pretrained import Pretrained
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.model.architecture import FREE_SETTINGS, Architecture, continued_encoder, new_encoder
from megabpdec.model.decoders import for_pretraining
from megabpdec.training.initial_state import has_same_decoder


def architectures_of(
    phases: Sequence[PhaseConfig], tokenizer: Tokenizer, source: Pretrained | None, resumed: Checkpoint | None
) -> list[Architecture]:
    """One for each phase. Those that a resumed run has begun keep their properties and constants."""
    saved = []
    if resumed:
        saved = [record.architecture for record in resumed.metadata.phases] or [resumed.metadata.architecture]
    config = phases[0].config
    model, seq_len = config.model, config.data.seq_len
    if source and model.init_from:
        encoder = continued_encoder(model, seq_len, saved[0] if saved else source.architecture)
    else:
        encoder = new_encoder(model, seq_len, tokenizer.vocab_size, tokenizer.id_of("pad_token"))
        if encoder.has_position_table and not model.max_positions:
            encoder = with_positions_for(encoder, phases)
            if saved and saved[0].max_positions >= seq_len:  # whatever the later phases have become
                encoder = replace(encoder, max_positions=saved[0].max_positions)

    architectures: list[Architecture] = []
    for index, phase in enumerate(phases):
        with in_phase(phase.name):
            if index:
                architecture = following_architecture(architectures[-1], phases[index - 1].config, phase.config)
            else:
                architecture = for_pretraining(encoder, model, config)
                earlier = source.checkpoint.metadata.config if source and source.checkpoint else None
                if config.run.start_phase and source and earlier and has_same_decoder(earlier, config):
                    architecture = _with_decoder_norm_of(source.architecture, architecture)
            if index < len(saved):
                export_as = model.export_as or saved[index].export_as
                architecture = replace(architecture.with_constants_of(saved[index]), export_as=export_as)
            else:
                architecture = check_exportable(architecture, class_is_given=model.export_as is not None or index > 0)
        architectures.append(architecture)
    return architectures


def _with_decoder_norm_of(source: Architecture, architecture: Architecture) -> Architecture:
    if source.generator and architecture.generator:
        return replace(architecture, generator=_with_decoder_norm_of(source.generator, architecture.generator))
    return replace(architecture, has_decoder_norm=source.has_decoder_norm)


def following_architecture(before: Architecture, earlier: Config, config: Config) -> Architecture:
    """That of a phase with `config`, after one with the architecture `before` and the config `earlier`."""
    if config.decoder.rules.is_seq2seq != earlier.decoder.rules.is_seq2seq:
        raise UserError("An encoder-decoder is another model, so decoder.kind=cross must hold for all phases or none.")
    keeps_decoder = has_same_decoder(earlier, config)
    free = config.model.model_dump(include=set(FREE_SETTINGS) - {"export_as"})
    model = ModelConfig(init_from="the phase before", init_with=["decoder"] if keeps_decoder else [], **free)
    encoder = continued_encoder(model, config.data.seq_len, before)
    return for_pretraining(encoder, model, config)


def with_positions_for(encoder: Architecture, phases: Sequence[PhaseConfig]) -> Architecture:
    """A table of learned positions is made long enough for every phase from the start."""
    return replace(encoder, max_positions=max(encoder.max_positions, *(each.config.data.seq_len for each in phases)))
