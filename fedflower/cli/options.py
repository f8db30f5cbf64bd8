"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

# Written out, so that help need not load the config.
_READING_KEYS = (
    "image-fit", "image-column", "label-column", "client-column", "split-column", "group-column", "image-folder",
    "test-split", "missing-labels", "class-names", "table-encoding", "pixel-range", "skip-unreadable",
    "rules-version", "partition",
)  # fmt: skip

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
    typer.Option("--set", metavar="KEY=VALUE", help=f"How the images are read: {', '.join(_READING_KEYS)}."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BestOption = Annotated[
    bool, typer.Option("--best", help="Take the model with the best validation score, in place of the last one.")
]
