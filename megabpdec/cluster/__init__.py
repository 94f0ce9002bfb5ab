"""SLURM jobs that keep a run going until it is finished."""
