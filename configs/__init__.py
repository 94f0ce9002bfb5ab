"""The presets, installed as `megabpdec.presets`."""
