"""The twin-run experiment: how far does training drift when one training image is replaced?"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedflower.analysis.stability import Drift, drift, write_stability
from fedflower.base.errors import RunError
from fedflower.base.text import first_few
from fedflower.config import Config
from fedflower.experiment.choices import leaving_an_image
from fedflower.report.digest import has_diverged
from fedflower.runs.reader import load_run
from fedflower.studies.expansion import Study, expand
from fedflower.studies.modes import centralized, gossip_on
from fedflower.studies.stock import run_folder


@dataclass(frozen=True)
class TwinStudy(Study):
    def write_results(self, folder: Path) -> list[Drift]:
        """A drift per setting, as stability.png and stability.csv."""
        settings: dict[Config, list[str]] = {}
        for name, config in self.runs.items():
            settings.setdefault(config.replace(substitution=0), []).append(name)
        drifts = []
        for names in settings.values():
            original, *twins = (load_run(run_folder(folder, name)) for name in names)
            if broken := [run.path.name for run in (original, *twins) if has_diverged(run)]:
                raise RunError(f"{first_few(broken)} diverged, and so has no drift. Try a lower learning-rate.")
            drifts.append(drift(original, twins))
        write_stability(drifts, folder)
        return drifts


def twin_study(
    config: Config, participation: Sequence[float], topologies: Sequence[str], repeats: int, points: int
) -> TwinStudy:
    """Each setting gets the original run, then `repeats` twins that each differ from it in another image."""
    config = leaving_an_image(config)
    rounds = np.unique(np.ceil(np.linspace(0, config.num_server_rounds, points + 1)[1:]).astype(int))
    kept = config.replace(keep_rounds=",".join(map(str, rounds)), clients_per_round=0)
    modes = [{**centralized(config), "fraction-train": share} for share in participation]
    modes += [gossip_on(topology, config) for topology in topologies]
    runs = expand("", kept.to_dict(), [modes, [{"substitution": repeat} for repeat in range(repeats + 1)]]).runs
    # Under gossip the distance is between each client's two models, so all of them are kept.
    everyone = f"0-{config.num_clients - 1}"
    return TwinStudy(
        "Stability",
        {name: run.replace(keep_clients=everyone if run.traits.uses_graph else "") for name, run in runs.items()},
    )
