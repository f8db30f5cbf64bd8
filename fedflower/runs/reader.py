"""Read a run folder, finished or still being written. Nothing here changes a file."""

import json
import tomllib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from fedflower.base.errors import InputError
from fedflower.base.text import counted
from fedflower.config import Config
from fedflower.config.keys.data import AS_FIRST_STORED
from fedflower.runs.scores import SCORES_FILE, TestScores, Which

if TYPE_CHECKING:
    from pandas import DataFrame

    from fedflower.strategies import Traits

STUDY_FILE = "study.json"
FORMAT_VERSION = 1


class TrainingRows(list[int]):
    """Rows of a run's training split. The type tells them from rows of the source, which count the test images too."""


@dataclass(frozen=True, repr=False)
class Run:
    """One run folder. docs/run-folder.md describes its files."""

    path: Path
    config: Config
    info: dict[str, Any]

    def __repr__(self) -> str:
        done, score = (
            f"{len(self.metrics)} of {self.config.num_server_rounds} rounds",
            self._last_evaluation.get(self.metric),
        )
        facts = [self.config.strategy.rpartition(":")[2], counted(self.config.num_clients, "client"), done, self.status]
        facts += [] if score is None else [f"last {self.metric.replace('_', ' ')} {score:.1%}"]
        return f"<Run {self.path}: {', '.join(facts)}>"

    @property
    def status(self) -> str:
        return str(self.info["status"])

    @cached_property
    def traits(self) -> "Traits":
        """What its strategy declared of itself. It is stored, so that reading a run imports no code of the user's."""
        from fedflower.strategies import Traits

        return TypeAdapter(Traits).validate_python(self.info["traits"]) if "traits" in self.info else self.config.traits

    def client_name(self, client: int | str) -> str:
        """A site's or a device's name, or else the client's number."""
        names = self.info.get("client_names") or ()
        return (names[int(client)] if int(client) < len(names) else "") or str(client)

    @property
    def has_learned(self) -> bool:
        """False where the last model is no better than always guessing the commonest class of the test images."""
        return self._last_evaluation.get(self.metric, 1) > (self.majority or -1) + 1e-9

    @property
    def metric(self) -> str:
        """The field by which to judge the run: balanced accuracy where the test images' classes are imbalanced."""
        return "balanced_accuracy" if self._last_evaluation.get("imbalanced") else "test_accuracy"

    @property
    def majority(self) -> float | None:
        """What always guessing the commonest class scores by that metric."""
        return self._last_evaluation.get(f"majority_{self.metric.removeprefix('test_')}")

    @property
    def best_round(self) -> int | None:
        """The round of best.safetensors. None without validation images."""
        return next((line["best_round"] for line in reversed(self.metrics) if "best_round" in line), None)

    @property
    def last_round(self) -> int:
        """The round at which the run has ended, or is meant to."""
        return int(self.info["ended_early"]["round"]) if self.info.get("ended_early") else self.config.num_server_rounds

    def scores(self, which: Which = "final") -> TestScores | None:
        file = self.path / SCORES_FILE
        stored = read_json(file).get(which) if file.exists() else None
        try:
            return TestScores.from_json(stored) if stored else None
        except (KeyError, TypeError, ValueError, AttributeError):
            raise InputError(f"{file} is damaged: it does not hold a model's scores.") from None

    @cached_property
    def _last_evaluation(self) -> dict[str, Any]:
        return next((line for line in reversed(self.metrics) if line.get("test_accuracy") is not None), {})

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict per round."""
        lines, privacy = read_metrics(self.path / "metrics.jsonl"), self.info.get("privacy", {})
        if "epsilon_of_one_copy" in privacy:  # its lines may leave the copies out, so the total stands for them
            return [line | {"epsilon": privacy["epsilon"]} for line in lines]
        return lines

    @cached_property
    def partition(self) -> list[list[int]] | None:
        """Each client's rows of the training split, where the server made the split."""
        file = self.path / "partition.json"
        return list(map(TrainingRows, read_json(file)["clients"])) if file.exists() else None

    @cached_property
    def validation(self) -> list[list[int]]:
        """Each client's rows that were held out for validation. Empty where the server held none out."""
        file = self.path / "partition.json"
        return read_json(file).get("validation", []) if file.exists() else []

    def rounds(self) -> "DataFrame":
        """A row per round, and a column for each metric that is one number."""
        from pandas import DataFrame

        return DataFrame([{k: v for k, v in line.items() if isinstance(v, int | float)} for line in self.metrics])

    def curve(self, name: str) -> dict[int, float]:
        """One metric by round, for the rounds that have it."""
        return {line["round"]: line[name] for line in self.metrics if line.get(name) is not None}

    def unscored(self, name: str = "test_accuracy", server_round: int | None = None) -> list[str]:
        """The sites whose images a score lacks, in that round or else in the last that has the score."""
        lines = [line for line in self.metrics if line.get(name) is not None and server_round in (None, line["round"])]
        line = lines[-1] if lines else {}
        kind = _kind_of(name)
        if line and "unscored" not in line and kind == "test" and self.info.get("data", True) is None:
            # Earlier releases noted only which sites they did score.
            for scores in filter(None, (self.scores("final"), self.scores("best"))):
                if scores.round == line["round"]:
                    return [self.client_name(c) for c in range(self.config.num_clients) if c not in scores.sites]
        return list(line.get("unscored", {}).get(kind, ()))

    def comparable_curve(self, name: str) -> dict[int, float]:
        """The evaluations that scored the same sites as the last one. Others are on other images."""
        lines = [
            (line, line.get("unscored", {}).get(_kind_of(name))) for line in self.metrics if line.get(name) is not None
        ]
        return {line["round"]: line[name] for line, lacking in lines if lacking == lines[-1][1]}

    def accuracy(self, name: str = "test_accuracy") -> dict[str, float]:
        """`final`, `best`, and `last10`: the mean of the evaluations in the last ten rounds. Empty before any.

        With validation images there is `selected` too, the score of the model that they chose.
        """
        curve, alike = self.curve(name), self.comparable_curve(name)
        if not curve:
            return {}
        recent = in_last_ten_rounds(alike)
        found = {"final": curve[max(curve)], "best": max(alike.values()), "last10": sum(recent) / len(recent)}
        return found | ({"selected": curve[self.best_round]} if self.best_round in curve else {})


def _kind_of(score: str) -> str:
    return next((kind for kind in ("validation", "personalised") if score.startswith(kind)), "test")


def in_last_ten_rounds(curve: dict[int, float]) -> list[float]:
    """The scores that `last10` averages. There are fewer than ten where not every round was evaluated."""
    last_round = max(curve)
    return [value for number, value in curve.items() if number > last_round - 10]


def load_run(folder: str | Path) -> Run:
    """Open a run folder."""
    path = Path(folder).expanduser().resolve()
    if not (path / "run.json").is_file():
        raise InputError(f"{path} is not a run folder: it has no run.json.")
    info = read_json(path / "run.json")
    version = info.get("format_version")
    if not isinstance(version, int) or "status" not in info:
        raise InputError(f"{path / 'run.json'} is damaged: it lacks format_version or status.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version}, and this fedflower reads up to {FORMAT_VERSION}. Upgrade fedflower."
        )
    try:
        values = tomllib.loads((path / "config.toml").read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path / 'config.toml'}: {error}") from None
    run = Run(path, Config.parse(AS_FIRST_STORED | values), info)
    if run.config.dp_level != "none":
        from fedflower.runs.spending import spent

        if privacy := spent(path, run.config, info, lambda: run.partition):
            info["privacy"] = privacy
    return run


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} is damaged: it does not hold a JSON object.")
    return content


def read_metrics(file: Path) -> list[dict[str, Any]]:
    """The whole lines of a metrics file. A half-written last line belongs to a round that never finished."""
    if not file.exists():
        return []
    *lines, _unfinished = file.read_bytes().split(b"\n")
    rounds = []
    for number, line in enumerate(lines, start=1):
        try:
            rounds.append(json.loads(line))
            rounds[-1]["round"]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{file}, line {number}, is damaged: it is not the JSON of one round.") from None
    return rounds
