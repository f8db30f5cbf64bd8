"""`fedflower keys`."""

from typing import Annotated

import typer


def keys(markdown: Annotated[bool, typer.Option("--markdown", help="As the table in the docs.")] = False) -> None:
    """List every config key with its default and its limits.

    \b
    Example:
      fedflower keys | grep moon
    """
    import json

    from fedflower.config import FIELDS, choices

    if markdown:
        print("| Key | Default | Allowed | Meaning |\n|---|---|---|---|")
    for key, field in FIELDS.items():
        signs = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
        limits = [
            f"{sign} {getattr(limit, name):,.10g}"
            for limit in field.metadata
            for name, sign in signs.items()
            if hasattr(limit, name)
        ]
        allowed, default = ", ".join(choices(key)) or " and ".join(limits), json.dumps(field.default)
        if markdown:
            print(f"| `{key}` | `{default}` | {allowed} | {field.description} |")
        else:
            print(f"{f'{key} = {default}':<36}# {field.description}{f' ({allowed})' if allowed else ''}")
