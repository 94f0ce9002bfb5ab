"""Launch scripts to copy, installed as `megabpdec.launchers`."""
