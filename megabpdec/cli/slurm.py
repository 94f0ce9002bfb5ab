"""The command that writes and submits SLURM jobs."""

import typer

commands = typer.Typer()
