"""One colour for each method, in every figure of a report."""

from collections.abc import Sequence
from itertools import chain, cycle

from matplotlib import colormaps
from matplotlib.colors import to_hex

from fedflower.report.drawing import BLUE, ORANGE
from fedflower.report.groups import METHOD, Group
from fedflower.strategies import FedAvg, Gossip

# The first five are told apart from blue, orange and each other under the common colour blindnesses.
_OTHERS = (
    "#169c78", "#b8559b", "#56b4e9", "#c9a100", "#4d4d4d", "#c1272d", "#6a3d9a", "#8c564b", "#7cb342", "#f48fb1",
    "#00606b", "#9e9e9e", "#1a1a6e", "#ffb066", "#5d6b00", "#b39ddb",
)  # fmt: skip
_USUAL = {FedAvg.label: BLUE, Gossip.label: ORANGE}

Colours = dict[Group, str]


def colours_of(groups: Sequence[Group]) -> Colours:
    """Where a report has a single method, its settings take the methods' place."""
    is_single = len({group.traits[METHOD] for group in groups}) == 1
    names = {group: group.label if is_single else group.traits[METHOD] for group in groups}
    chosen: dict[str, str] = {}
    for group in groups:
        if group.method.is_plain and (usual := _USUAL[group.method.family]) not in chosen.values():
            chosen.setdefault(names[group], usual)
    others = [name for name in dict.fromkeys(names.values()) if name not in chosen]
    spare = [colour for colour in (BLUE, ORANGE) if colour not in chosen.values()]
    palette = chain(_OTHERS, spare, cycle(map(to_hex, colormaps["tab20b"](range(20)))))
    chosen |= dict(zip(others, palette, strict=False))
    return {group: chosen[name] for group, name in names.items()}
