"""Scripts that start training on several GPUs or nodes, for users to copy. Installed as `megabpdec.launchers`."""
