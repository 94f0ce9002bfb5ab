"""Commands that start, look into and export runs."""

import typer

commands = typer.Typer()
