"""The command that sizes a job before it is queued."""

import typer

commands = typer.Typer()
