"""Commands that check and time this machine."""

import typer

commands = typer.Typer()
