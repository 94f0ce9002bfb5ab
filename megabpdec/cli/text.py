"""Commands that turn text into tokenizers and datasets."""

import typer

commands = typer.Typer()
