"""`fedflower keys`."""

from typing import Annotated

import typer

from fedflower.base.errors import InputError


def keys(
    word: Annotated[
        str, typer.Argument(metavar="[WORD]", help="Only the keys that have to do with this.", show_default=False)
    ] = "",
    markdown: Annotated[bool, typer.Option("--markdown", help="As the table in the docs.")] = False,
) -> None:
    """List the config keys with their defaults and limits, or those that have to do with a word.

    \b
    Example:
      fedflower keys skew
    """
    from fedflower.config.hints import key_hint
    from fedflower.config.reference import commented_toml, keys_about, markdown_table

    if not (found := keys_about(word)):
        raise InputError(f"No key has to do with {word!r}.{key_hint(word)} `fedflower keys` lists them all.")
    print((markdown_table if markdown else commented_toml)(found), end="")
