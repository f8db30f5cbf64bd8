"""The observer that keeps the model with the best validation score, and writes scores.json."""

import math
from pathlib import Path
from typing import Any

from fedflower.base.text import counted
from fedflower.runs.atomic import write_bytes, write_json
from fedflower.runs.checkpoint import checkpoint_folder
from fedflower.runs.scores import BEST_FILE, SCORES_FILE
from fedflower.runs.tally import ENOUGH_IMAGES, Tally
from fedflower.server.observers.base import FinishedRound, Observer


class BestModel(Observer):
    """The files in the run folder can be ahead of the checkpoint, so a resumed run first puts them back."""

    stored_as = "BestModel"

    def begin(self) -> None:
        if "round" in self.state:
            write_bytes(self.run.folder / BEST_FILE, best_copy(self.run.folder, self.state["round"]).read_bytes())
        else:
            (self.run.folder / BEST_FILE).unlink(missing_ok=True)
        self._write_scores()

    def measure(self, finished: FinishedRound) -> dict[str, Any]:
        state, test = self.state, finished.scores.get("final")
        if test:
            state["final"] = test.to_json()
        if not finished.validation:
            return {}
        if self._is_better(finished.validation):
            tallies = {holder: [each.to_json(), each.loss_sum] for holder, each in finished.validation.items()}
            state.update(round=finished.number, misses=0, validation=tallies, best=test and state["final"])
        else:
            state["misses"] = state.get("misses", 0) + 1
        return {"best_round": state.get("round"), "selected_by": state["metric"]}

    def record(self, finished: FinishedRound) -> None:
        if self.state.get("round") == finished.number:
            self.run.export(finished.model, finished.number, self.run.folder / BEST_FILE)
        if finished.scores:
            self._write_scores()

    def reason_to_end(self) -> str:
        if not 0 < self.config.patience <= (misses := self.state.get("misses", 0)):
            return ""
        return f"The validation score has not risen for {counted(misses, 'evaluation')}. To go on, raise patience."

    def before_commit(self) -> None:
        # A crash may have left a copy with this name, from a round that then ran again.
        if "round" in self.state and self.state.get("copied") != self.state["round"]:
            write_bytes(best_copy(self.run.folder, self.state["round"]), (self.run.folder / BEST_FILE).read_bytes())
            self.state["copied"] = self.state["round"]

    def committed(self, state: dict[str, Any]) -> None:
        for file in checkpoint_folder(self.run.folder).glob("best-*.safetensors") if "round" in state else ():
            if int(file.stem.removeprefix("best-")) < state["round"]:
                file.unlink()

    def _is_better(self, now: dict[str, Tally]) -> bool:
        """Two models are compared on the images that both were scored on, since a device may have been away."""
        whole, metric = Tally.joined(now.values()), self.config.select_by.replace("-", "_")
        if metric == "auto":
            balanced = "capped_" * (min(whole.support.values(), default=0) < ENOUGH_IMAGES) + "balanced_accuracy"
            metric = balanced if whole.is_imbalanced else "accuracy"
        metric, stored = self.state.setdefault("metric", metric), self.state.get("validation")
        if not math.isfinite(whole.loss_sum):
            return False
        if stored is None:
            return True
        if not (both := sorted(now.keys() & stored.keys())):
            return False
        before = Tally.joined(Tally(Tally.from_json(stored[holder][0]).counts, stored[holder][1]) for holder in both)
        gain = getattr(Tally.joined(now[holder] for holder in both), metric) - getattr(before, metric)
        return bool(gain < 0 if metric == "loss" else gain > 1e-12)

    def _write_scores(self) -> None:
        if scores := {which: self.state[which] for which in ("final", "best") if self.state.get(which)}:
            write_json(self.run.folder / SCORES_FILE, scores)
        else:
            (self.run.folder / SCORES_FILE).unlink(missing_ok=True)


def best_copy(run_folder: Path, server_round: int) -> Path:
    return checkpoint_folder(run_folder) / f"best-{server_round}.safetensors"
