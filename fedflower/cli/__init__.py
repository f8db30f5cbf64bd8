"""The `fedflower` command. Each command imports what it needs when it runs, so that --help is instant."""

import sys

import typer

from fedflower.errors import InputError, RunError

app = typer.Typer(
    help="Train one image model across many data owners, centralized or by gossip.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    try:
        app()
    except (InputError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
