"""The words for what a run has spent."""

from collections.abc import Mapping
from decimal import ROUND_CEILING, Context
from typing import Any


def rounded_up(epsilon: float, digits: int = 3) -> str:
    """Rounding to the nearest would state less than was spent."""
    return f"{float(Context(digits, ROUND_CEILING).create_decimal(str(epsilon))):g}"


def guarantee(privacy: Mapping[str, Any]) -> str:
    """`privacy` is that of a run's `info`."""
    numbers = f"epsilon {rounded_up(privacy['epsilon'])} and delta {privacy['delta']:g}"
    unit = "What each image adds to the training" if privacy.get("exact_counts") else f"Each {privacy['level']}"
    return " ".join([f"{unit} is protected with {numbers}.", *shortfalls(privacy).values()])


def shortfalls(privacy: Mapping[str, Any]) -> dict[str, str]:
    """The ways, by topic, in which a run that an earlier release began gives less than a new one."""
    found, copies = {}, privacy.get("most_copies", 1)
    if privacy.get("exact_counts"):
        found["sizes"] = (
            "This run follows each site's exact number of images, so it does not hide whether an image is there from "
            "someone who knows the site's other images. A new run does."
        )
    if copies > 1 and privacy["level"] == "image":
        found["copies"] = (
            f"The split deals some images up to {copies} times. dp-epsilon = {privacy['budget']:g} limits each copy, "
            "and the epsilon that is stated counts them all."
        )
    elif copies > 1:
        found["copies"] = f"The split deals some images up to {copies} times, and those have less protection."
    return found


def what_the_server_sees(is_blind: bool, uses_graph: bool, why_open: str) -> str:
    if not is_blind:
        return f"The server sees each site's update{': ' * bool(why_open)}{why_open}."
    seen = (
        "relays sealed models, and sees only their mean" if uses_graph else "sees only the sums of the sites' updates"
    )
    return f"The server {seen}. It still hears each site's number of images, and the losses and scores that it reports."
