"""The exact head of all clients' images on a frozen model, in one round. The app fits it, as for a head start."""

from collections.abc import Iterator
from typing import Any

from fedflower.base.errors import InputError

from .aggregators import Mean
from .arrays import Model
from .base import RoundStrategy
from .codecs import NoCompression
from .result import Update


class Ridge(RoundStrategy):
    name, label = "ridge", "Ridge head"
    closed_form = exact_on_fast_path = True

    @classmethod
    def check(cls, config: Any) -> None:
        plain = {
            "aggregator": Mean.name,
            "compression": NoCompression.name,
            "local-rule": "plain",
            "train-only": "head",
        }
        for key, value in (plain | {"fault": "wrong-labels", "num-server-rounds": 1}).items():
            if (given := getattr(config, key.replace("-", "_"))) != value:
                raise InputError(
                    f"strategy = ridge adds up exact sums in one round, so {key} = {given} has no meaning. "
                    "To train on from that head, choose another strategy and set head-start = ridge."
                )

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        return None
