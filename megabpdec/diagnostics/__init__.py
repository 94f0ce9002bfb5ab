"""Checks of a machine: `doctor` and `gpu-check`."""
