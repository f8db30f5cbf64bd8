"""scores.json: the test scores of the last and the best model, class by class and site by site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from fedflower.runs.tally import Tally

SCORES_FILE, BEST_FILE = "scores.json", "best.safetensors"
Which = Literal["final", "best"]


@dataclass(frozen=True)
class SiteScore:
    accuracy: float
    balanced_accuracy: float
    images: int = 0
    """The site's own test images. Where it has none, the scores are estimates."""

    @classmethod
    def measured(cls, tally: Tally) -> Self:
        return cls(tally.accuracy, tally.balanced_accuracy, tally.images)

    @classmethod
    def estimated(cls, tally: Tally, label_counts: Sequence[int]) -> Self | None:
        """A score from the recalls on all test images, for the classes that the site trains on."""
        held = [(label_counts[label], recall) for label, recall in tally.recalls.items() if label_counts[label]]
        if not held:
            return None
        accuracy = sum(count * recall for count, recall in held) / sum(count for count, _ in held)
        return cls(float(accuracy), sum(recall for _, recall in held) / len(held))


@dataclass(frozen=True)
class TestScores:
    __test__ = False

    round: int
    tally: Tally
    sites: Mapping[int, SiteScore]
    unscored: Sequence[str] = ()
    """The sites whose test images the tally lacks."""

    def to_json(self) -> dict[str, Any]:
        sites = {str(client): vars(score) for client, score in self.sites.items()}
        lacking = {"unscored": list(self.unscored)} if self.unscored else {}
        return {"round": self.round, "confusion": self.tally.to_json(), "sites": sites, **lacking}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        sites = {int(client): SiteScore(**score) for client, score in stored["sites"].items()}
        return cls(stored["round"], Tally.from_json(stored["confusion"]), sites, tuple(stored.get("unscored", ())))
