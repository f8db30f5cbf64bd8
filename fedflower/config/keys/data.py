"""Which images there are, and who holds them."""

from typing import Literal

from fedflower.config.keys.declaration import Keys, key, when

DEVICE_DATA = "devices"
_DIRICHLET = when("partition", "dirichlet")


class DataKeys(Keys):
    owner = "data"

    # The data may have moved when a run is resumed; its fingerprint shows whether it is the same.
    dataset: str = key(
        "digits", "A built-in set, a Hub id or a local path; `devices` when the server has no images",
        names=lambda: ("digits", "cifar10", DEVICE_DATA), path="server", names_itself=True, changes_on_resume=True,
        min_length=1,
    )  # fmt: skip
    image_size: int = key(0, "Side in pixels at which images are cached; 0 chooses from the data", ge=0, le=1024)
    image_column: str = key("", "Image column of a Hub, Parquet or CSV set; empty finds it")
    label_column: str = key("", "Label column; empty finds it")
    test_share: float = key(0.2, "Share held out where the data has no test split", ge=0, le=0.9)
    skip_unreadable: bool = key(False, "Go on without images that cannot be decoded")
    classes: str = key(
        "", "Class names, with commas between them; empty takes all that the devices have",
        read=when("dataset", DEVICE_DATA), is_list=True,
    )  # fmt: skip


class SplitKeys(Keys):
    owner = "split"

    partition: Literal["dirichlet", "labels", "iid", "natural"] = key(
        "dirichlet", "How images are dealt to clients", names_itself=True
    )
    dirichlet_alpha: float = key(
        0.1, "Label skew: smaller is more skewed", read=_DIRICHLET, ge=1e-4, le=1e6, changes_step_cost=False
    )
    dirichlet_disjoint: bool = key(False, "Never give one image to two clients", read=_DIRICHLET)
    labels_per_client: int = key(4, "Consecutive labels per client", read=when("partition", "labels"), ge=1, le=100_000)
    samples_per_client: int = key(
        0, "Images per client; 0 is an equal share of all", read=when("partition", "dirichlet", "labels", "iid"),
        ge=0, le=10**7, changes_step_cost=False,
    )  # fmt: skip
