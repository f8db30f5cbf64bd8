"""A survey asks the sites questions, and trains no shared model. `recommend` and `audit` are made of surveys and runs.

The command writes its request into the key `survey`, and the findings come back with the event that ends the run. So
the server may be on another machine.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

PREFIX = "survey:"
FACTS, FILLER, COMPARE = "survey:facts", "survey:filler", "survey:compare"
EXAMINE, TOKENS, BLIND = "survey:examine", "survey:tokens", "survey:blind"
REQUEST, HELD_OUT, FEDERATED, UNSEEN = "request", "held-out", "federated", "unseen"
"""The request goes with a question in its config, and the others as records."""
MOST_FILLER_BYTES = 32 * 2**20


class Records(BaseModel):
    """An ordinary run, whose small files come back."""

    kind: Literal["records"] = "records"


class Describe(BaseModel):
    kind: Literal["describe"] = "describe"
    models: list[str]
    """Each device times these."""
    times_links: bool


class Examine(BaseModel):
    kind: Literal["examine"] = "examine"


class Compare(BaseModel):
    kind: Literal["compare"] = "compare"
    federated: str
    """The file of the model, on the server."""
    unseen: dict[str, list[int]] = {}
    """The files of other models, each with the sites that it never saw."""
    penalty: float | None = None
    """Of a ridge head. With it, each site works out the head without its own sums."""
    rates: list[float] = []
    """A site that trains alone tries each, and keeps what does best on its own validation images."""
    passes: float = 0.0
    least_steps: int = 0
    is_balanced: bool = True


Request = Annotated[Records | Describe | Examine | Compare, Field(discriminator="kind")]
ANY_REQUEST: TypeAdapter[Request] = TypeAdapter(Request)


class RunRecords(BaseModel):
    folder: str
    files: dict[str, str]


class SiteFacts(BaseModel):
    name: str
    fingerprint: str
    training_images: list[int]
    """By class."""
    held_out_images: int
    seconds_per_image: dict[str, float]
    """Of a forward pass, by model."""
    upload: float | None = None
    download: float | None = None
    """Bytes per second."""


class FleetFacts(BaseModel):
    classes: tuple[str, ...]
    sites: list[SiteFacts]
    devices: str
    """The value of that key which names these sites."""
    is_blind: bool
    """Whether they can hide a run from the server."""


class SiteComparison(BaseModel):
    """Scores on one site's test images. Where it has none of its own, they are those that belong to no site."""

    name: str
    test_images: int = 0
    has_own: bool = True
    effective_images: float = 0.0
    """So many independent images of equal weight would give a score as precise."""
    clustering: float = 1.0
    """The factor by which groups of related images have lowered that number."""
    alone: float | None = None
    federated: float | None = None
    unseen: float | None = None
    disagreement: float = 0.0
    """The weighted share of the images that only one of `alone` and `federated` gets right."""


class Comparisons(BaseModel):
    sites: list[SiteComparison]
