"""The settings of a run: their schema, and reading them from presets, files and the command line."""

from megabpdec.config.loading import load_config, preset_names
from megabpdec.config.schema import Config

__all__ = ["Config", "load_config", "preset_names"]
