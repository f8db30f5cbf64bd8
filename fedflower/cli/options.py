"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigArgument = Annotated[
    str | None, typer.Argument(metavar="[CONFIG]", help="A preset's name or a TOML file.", show_default=False)
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one key. Strings need no quotes.")
]
RunArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.", show_default=False)]
StudyOption = Annotated[Path, typer.Option("--out", metavar="DIR", help="The study's folder.", show_default=False)]
NodesOption = Annotated[
    int | None, typer.Option("--nodes", min=1, max=20_000, help="Simulated SuperNodes. Results do not depend on it.")
]
SuperLinkOption = Annotated[
    str | None, typer.Option("--superlink", metavar="NAME", help="A connection in Flower's config.toml to run on.")
]
DatasetOption = Annotated[
    str | None, typer.Option("--dataset", metavar="PATH", help="Other labelled images, in place of the run's.")
]
ReadingOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="How --dataset is read, such as skip-unreadable=true."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
