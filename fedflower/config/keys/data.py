"""Which images there are, and who holds them."""

import math
from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import model_validator

from fedflower.config.keys.declaration import AUTO, Keys, When, key, when

DEVICE_DATA = "devices"
AUTO_RANGE, FULL_RANGE = "auto", "full"
NONE, DISTINCT = "none", "distinct"
AS_FIRST_STORED = {"rules-version": 1, "image-fit": "crop"}
"""The values that hold for a stored run whose config lacks these keys."""
_NOT_DIGITS = When("`dataset` is not digits", lambda config, _: config.dataset != "digits")
_HAS_RULES = When(
    "`dataset` is not digits, or `aggregator` is not mean",
    lambda config, _: config.dataset != "digits" or config.aggregator != "mean",
)
_PARTITIONS = ("dirichlet", "labels", "iid", "natural")
_DIRICHLET = when("partition", "dirichlet")
_DEALT = when("partition", "dirichlet", "labels", "iid")


def pixel_bounds(text: str) -> tuple[float, float]:
    """The values that become black and white, from `LOW,HIGH`."""
    with suppress(ValueError):
        low, high = map(float, text.split(","))
        if low < high and math.isfinite(high - low):
            return low, high
    raise ValueError(
        f"pixel-range = {text!r} must be {AUTO_RANGE}, {FULL_RANGE}, or the values for black and white, such as 0,4095."
    )


def _reading_key(default: Any, description: str, **facts: Any) -> Any:
    # The data's fingerprint shows whether a resumed run still reads the same.
    return key(default, description, reads_data=True, changes_on_resume=True, **facts)


class DataKeys(Keys):
    owner = "data"

    # The data may have moved when a run is resumed; its fingerprint shows whether it is the same.
    dataset: str = key(
        "digits", "A built-in set, a Hub id or a local path; `devices` when the server has no images",
        names=lambda: ("digits", "cifar10", DEVICE_DATA), path="server", names_itself=True, changes_on_resume=True,
        min_length=1,
    )  # fmt: skip
    image_size: int = key(0, "Side in pixels at which images are cached; 0 suits model and data", ge=0, le=1024)
    image_fit: Literal["pad", "stretch", "crop"] = key(
        "pad", "How a photo becomes a square: whole between grey bars, stretched, or cropped about its centre",
        read=_NOT_DIGITS, reads_data=True, changes_step_cost=False,
    )  # fmt: skip
    image_column: str = _reading_key("", "Image column of a Hub, Parquet or CSV set; empty finds it")
    label_column: str = _reading_key("", "Label column, or a column per class; empty finds it", is_list=True)
    client_column: str = _reading_key(
        "", "Column that names each row's owner; empty finds it", read=when("partition", "natural")
    )
    split_column: str = _reading_key("", "Column that says train, test or val; empty finds it, and `none` takes none")
    group_column: str = _reading_key(
        "", "Column whose rows stay on one side of every split; empty finds it, and `none` takes none"
    )
    image_folder: str = _reading_key("", "Folder of a label table's images, relative to the table; empty finds it")
    test_split: str = _reading_key("", "Split to score on; empty takes test, else val, and `none` holds out a share")
    missing_labels: str = _reading_key(
        "", "Labels that mark an image as unlabelled, such as -1; empty finds them, and `none` makes each a class",
        is_list=True,
    )  # fmt: skip
    class_names: str = _reading_key(
        "", "Names that mean another class, as `gliomas=glioma`; `distinct` makes any doubtful name a class of its own",
        is_list=True,
    )  # fmt: skip
    table_encoding: str = _reading_key("", "Encoding of a label table that is not Unicode; empty estimates it")
    pixel_range: str = key(
        AUTO_RANGE, "Values of 16-bit and float images that become black and white, as `LOW,HIGH`; `auto` measures "
        "them, and `full` is the pixel type's range", names=lambda: (AUTO_RANGE, FULL_RANGE), is_list=True,
        reads_data=True,
    )  # fmt: skip
    test_share: float = key(0.2, "Share held out where the data has no test split", ge=0, le=0.9)
    skip_unreadable: bool = _reading_key(False, "Go on without images that cannot be decoded or have no label")
    rules_version: int = key(
        2, "1 keeps the rules of runs that earlier releases stored, under which copies and groups can leak",
        read=_HAS_RULES, reads_data=True, ge=1, le=2, changes_step_cost=False,
    )  # fmt: skip
    classes: str = key(
        "", "Class names, with commas between them; empty takes all that the devices have",
        read=when("dataset", DEVICE_DATA), is_list=True,
    )  # fmt: skip

    @property
    def keeps_first_rules(self) -> bool:
        return self.rules_version == 1

    @property
    def renamed_classes(self) -> dict[str, str]:
        pairs = (item.partition("=") for item in self.class_names.split(",") if "=" in item)
        return {name.strip(): meant.strip() for name, _, meant in pairs}

    @property
    def has_distinct_classes(self) -> bool:
        """Whether a name that may be a misspelling, or several labels, is a class of its own."""
        return self.keeps_first_rules or DISTINCT in map(str.strip, self.class_names.lower().split(","))

    @model_validator(mode="after")
    def _class_names_are_pairs(self) -> Self:
        for item in filter(None, map(str.strip, self.class_names.split(","))):
            if item.lower() != DISTINCT and not all(map(str.strip, item.partition("=")[::2])):
                raise ValueError(f"class-names has {item!r}. Write pairs such as gliomas=glioma, or {DISTINCT}.")
        return self

    @model_validator(mode="after")
    def _pixel_range_is_valid(self) -> Self:
        if self.pixel_range not in (AUTO_RANGE, FULL_RANGE):
            pixel_bounds(self.pixel_range)
        return self

    @model_validator(mode="after")
    def _table_encoding_is_known(self) -> Self:
        try:
            b"text".decode(self.table_encoding or "ascii", errors="replace")
        except (LookupError, ValueError):
            raise ValueError(
                f"table-encoding = {self.table_encoding!r} is not an encoding. Name one such as cp1250 or shift_jis."
            ) from None
        return self


class SplitKeys(Keys):
    owner = "split"

    partition: str = key(
        "dirichlet", "How images are dealt to clients; `auto` is natural where the data names owners, else dirichlet",
        names=lambda: (AUTO, *_PARTITIONS), plugin="function", path="server", is_automatic=True, names_itself=True,
        reads_data=True,
    )  # fmt: skip
    dirichlet_alpha: float = key(
        0.1, "Label skew: smaller is more skewed", read=_DIRICHLET, ge=1e-4, le=1e6, changes_step_cost=False
    )
    dirichlet_disjoint: bool = key(True, "Deal no image twice, under any of these partitions", read=_DEALT)
    labels_per_client: int = key(4, "Consecutive labels per client", read=when("partition", "labels"), ge=1, le=100_000)
    samples_per_client: int = key(
        0, "Images per client; 0 is an equal share of all", read=_DEALT,
        ge=0, le=10**7, changes_step_cost=False,
    )  # fmt: skip
    size_skew: float = key(
        0.0, "Unequal clients: the standard deviation of the logarithm of their sizes; 0 is off", read=_DEALT,
        ge=0, le=5, changes_step_cost=False,
    )  # fmt: skip
    feature_skew: float = key(
        0.0, "Strength of a fixed change of colour, contrast and brightness per client; 0 is off",
        ge=0, le=1, changes_step_cost=False,
    )  # fmt: skip

    @property
    def has_own_partition(self) -> bool:
        """Whether a file or a function of the user's deals the images."""
        return self.partition not in _PARTITIONS
