"""`fedflower keys`."""

from typing import Annotated

import typer


def keys(markdown: Annotated[bool, typer.Option("--markdown", help="As the table in the docs.")] = False) -> None:
    """List every config key with its default and its limits.

    \b
    Example:
      fedflower keys | grep moon
    """
    from fedflower.config.reference import commented_toml, markdown_table

    print(markdown_table() if markdown else commented_toml(), end="")
