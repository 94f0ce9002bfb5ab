"""Commands that fine-tune an encoder and score it."""

import typer

commands = typer.Typer()
