"""Running on SLURM: generating a job script that restarts itself, and submitting it."""
