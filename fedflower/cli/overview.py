"""The first page of help: the commands by job, each with its whole first sentence."""

import inspect
from collections.abc import Mapping
from itertools import groupby
from typing import Annotated, Any

import click
import typer

import fedflower


class CommandsByJob(typer.core.TyperGroup):
    """A command's job is its `rich_help_panel`."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        commands: Mapping[str, Any] = self.commands
        width = max(map(len, commands))
        for job, names in groupby(commands, lambda name: commands[name].rich_help_panel):
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), _first_sentence(commands[name])) for name in names])


def _first_sentence(command: click.Command) -> str:
    paragraph = " ".join(inspect.cleandoc(command.help or "").partition("\n\n")[0].split())
    return paragraph.partition(". ")[0].rstrip(".") + "."


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"fedflower {fedflower.__version__}")
        raise typer.Exit


def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train one image model across many data owners, centralized or by gossip."""
