"""The contract that every method must keep, checked through real Flower on the embedded digits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from fedflower.base.errors import InputError
from fedflower.base.patches import uses_own_ray
from fedflower.config import Config, Scalar
from fedflower.launch.progress import Display, RunOutcome
from fedflower.runs.folder import LOG_FILE
from fedflower.runs.reader import Run, load_run
from fedflower.strategies import FedAvg, Gossip, Parts
from fedflower.strategies.hooks import HOOK_LOG
from fedflower.studies.own_parts import built_in_bases, uncalled_hooks

_ROUNDS = 6
_BASE: dict[str, Scalar] = {
    "num-clients": 5, "fraction-train": 0.8, "samples-per-client": 80, "dirichlet-alpha": 1.0, "local-epochs": 2,
    "batch-size": 16, "num-server-rounds": _ROUNDS, "schedule-rounds": _ROUNDS, "eval-every": 3, "topology": "ring",
    "model": "fedflower.models.probe:probe", "personalised-samples": 50, "fedala-max-epochs": 3, "fedbabu-epochs": 1,
    "dirichlet-disjoint": False, "device": "cpu", "report": False,
}  # fmt: skip
_DROPOUTS: dict[str, Scalar] = {"dropout-rate": 0.25, "quorum": 0.0}
# Holding images out leaves clients of unequal sizes, which take unequal numbers of steps.
_UNEVEN: dict[str, Scalar] = {
    "validation-share": 0.4, "batch-size": 4, "local-epochs": 1, "precision": "float64", "fast-path": False,
}  # fmt: skip
_LEAST_ACCURACY = 0.5
_VARYING = ("seconds", "timing", "bytes_relayed", "client_seconds")


@dataclass(frozen=True)
class Check:
    case: str
    promise: str
    problem: str = ""
    """Empty where the promise is kept."""


@dataclass(frozen=True)
class Contract:
    """One method's runs, and what they must show."""

    case: str
    config: Config
    folder: Path

    @classmethod
    def of(cls, case: str, settings: Mapping[str, Any], folder: Path) -> "Contract":
        if (config := Config.parse({**_BASE, **settings})).dp_level != "none":
            raise InputError("A private run never repeats, so it cannot be checked. Leave out dp-level.")
        if config.is_ridge:
            raise InputError("strategy = ridge has one round and no parts of your own, so there is nothing to check.")
        return cls(case, config, folder)

    def queue(self) -> dict[str, dict[str, Scalar]]:
        """Other runs stand between a run's halves, so that nothing left in a process can stand in for a checkpoint."""
        rounds, config = self.config.num_server_rounds, self.config.replace(**_DROPOUTS)
        configs = {
            "halves": config.replace(num_server_rounds=rounds // 2),
            "whole": self.config,
            "dropouts": config,
            "by-value": config.replace(transport="arrays"),
        }
        if self.config.compression == Config().compression:  # a codec sees other numbers on the fast path
            exact = self.config.replace(precision="float64", num_server_rounds=2, local_epochs=1, weight_decay=0.05)
            configs |= {"fast": exact, "stock": exact.replace(fast_path=False)}
        if bases := built_in_bases(self.config):
            configs["own"] = own = config.replace(**_UNEVEN)
            configs |= {f"base-{key}": own.replace(**{key: base}) for key, base in bases.items()}
        queue = {name: run.replace(output_dir=str(self.folder / name)).to_dict() for name, run in configs.items()}
        return queue | {"resumed": {"resume": str(self.folder / "halves"), "resume-rounds": rounds}}

    def checks(self, outcomes: Mapping[str, RunOutcome]) -> Iterator[Check]:
        """`outcomes` has the names of `queue`."""
        promises: dict[str, tuple[Any, ...]] = {
            "It learns, and no client fails": (_learns, "whole"),
            "It goes on when clients drop out": (_survives, "dropouts"),
            "Weights and bytes do not depend on the transport": (_same, "dropouts", "by-value"),
            "It resumes exactly": (_same, "dropouts", "resumed"),
            "The fast path is exact, or off": (_close, "fast", "stock"),
        }
        for key, base in built_in_bases(self.config).items():
            if not outcomes[f"base-{key}"].error:
                promises[f"It differs from {key} = {base}"] = _differs, "own", f"base-{key}"
        for promise, (judge, *names) in promises.items():
            if names[0] in outcomes:
                error = next(filter(None, (outcomes[name].error for name in names)), "")
                problem = error or judge(*(load_run(str(outcomes[name].folder)) for name in names))
                yield Check(self.case, promise, problem)


def contracts_for(settings: Mapping[str, Any], folder: Path) -> list[Contract]:
    """The contracts under the strategy that `settings` name, or else under both modes."""
    modes = [FedAvg.name] if "server-optimizer" in settings else [FedAvg.name, Gossip.name]
    strategies = [settings["strategy"]] if "strategy" in settings else modes
    cases = {str(name).rpartition(":")[2]: {**settings, "strategy": name} for name in strategies}
    return [Contract.of(case, values, folder / case) for case, values in cases.items()]


def check_contract(settings: Mapping[str, Any], folder: Path, quiet: bool = False) -> list[Check]:
    from fedflower.experiment.planning import place
    from fedflower.launch.preflight import check_run
    from fedflower.launch.runner import simulate
    from fedflower.launch.simulation import simulation_runtime

    contracts = contracts_for(settings, folder)
    queue = {(contract.case, name): run for contract in contracts for name, run in contract.queue().items()}
    with (
        TemporaryDirectory() as hook_log,
        simulation_runtime(**{HOOK_LOG: hook_log}) as runtime,
        Display([" ".join(name) for name in queue], quiet, terse=True) as display,
    ):
        placement, *_ = [
            place(check_run(contract.config.replace(output_dir=str(contract.folder)))) for contract in contracts
        ]
        folder.mkdir(parents=True, exist_ok=True)
        simulate(runtime, list(queue.values()), placement, 1, None, display, folder / LOG_FILE)
        # The workers of a Ray cluster have their own environment, and so leave no trace.
        of_hooks = check_hooks_were_called(contracts, Path(hook_log)) if uses_own_ray() else []
    outcomes = dict(zip(queue, display.outcomes, strict=True))
    checks: list[Check] = []
    for contract in contracts:
        checks += contract.checks({name: each for (case, name), each in outcomes.items() if case == contract.case})
    return checks + of_hooks


def check_hooks_were_called(contracts: Sequence[Contract], hook_log: Path) -> list[Check]:
    """One check for all cases, since a hook may serve only one of them."""
    if not any(built_in_bases(contract.config) for contract in contracts):
        return []
    uncalled = uncalled_hooks((contract.config for contract in contracts), hook_log)
    problem = f"No run called {' or '.join(uncalled)}. Another hook that you override may have taken its place."
    problem += " `personalise` needs `personalises = True`." * any(name.endswith(".personalise") for name in uncalled)
    case = " and ".join(contract.case for contract in contracts)
    return [Check(case, "Every hook that it overrides is called", problem if uncalled else "")]


def _learns(run: Run) -> str:
    if failures := [reason for line in run.metrics for reason in line["failures"].values()]:
        return f"A client failed: {failures[0]}"
    accuracy = max(run.metrics[-1].get(name, 0) for name in ("test_accuracy", "personalised_accuracy"))
    return "" if accuracy >= _LEAST_ACCURACY else f"It scored {accuracy:.0%}, where {_LEAST_ACCURACY:.0%} is the least."


def _survives(run: Run) -> str:
    from fedflower.strategies import DROPPED_OUT

    others = [reason for line in run.metrics for reason in line["failures"].values() if reason != DROPPED_OUT]
    return f"A client failed: {others[0]}" if others else "" if run.has_learned else "It learned nothing."


def _same(first: Run, second: Run) -> str:
    for one, other in zip(first.metrics, second.metrics, strict=True):
        if differing := [name for name in one | other if name not in _VARYING and one.get(name) != other.get(name)]:
            return (
                f"In round {one['round']}, {differing[0]} was {one.get(differing[0])} "
                f"and then {other.get(differing[0])}. "
                "Draw randomness from the generators that you are given, and keep no state in globals or classes."
            )
    return "" if _largest_difference(first, second) == 0 else "The final weights differ."


def _differs(own: Run, base: Run) -> str:
    scores = [run.metrics[-1].get("personalised_accuracy") for run in (own, base)]
    if scores[0] != scores[1] or _largest_difference(own, base) > 1e-10:
        return ""
    return "It gives the same weights, so nothing that it overrides has had an effect."


def _close(fast: Run, stock: Run) -> str:
    if any(part.skips_dormant for part in Parts(fast.config).classes):
        losses = [run.metrics[-1]["test_loss"] for run in (fast, stock)]
        return (
            "" if abs(losses[0] - losses[1]) < 1e-8 else f"The test loss is {losses[0]}, and the stock's {losses[1]}."
        )
    if (difference := _largest_difference(fast, stock)) < 1e-8:
        return ""
    return f"The weights differ by up to {difference:.2g} from the stock model's. `exact_on_fast_path` must be false."


def _largest_difference(first: Run, second: Run) -> float:
    one, other = (load_file(run.path / "model.safetensors") for run in (first, second))
    return max(float(np.abs(one[name] - other[name]).max()) for name in one)
