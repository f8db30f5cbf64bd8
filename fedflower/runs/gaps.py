"""Says which sites a run's scores lack."""

from fedflower.base.text import first_few, printable
from fedflower.runs.reader import Run


def score_gaps(run: Run) -> list[str]:
    """A sentence for each score that stands for the run, and is not over all its sites."""
    scores = {
        "The last test score": run.unscored(),
        "The personalised score": run.unscored("personalised_accuracy"),
    }
    if best := run.best_round:
        scores["The validation score that chose the best model"] = run.unscored("validation_accuracy", best)
        scores["The best model's test score"] = run.unscored("test_accuracy", best)
    gaps = [f"{score} lacks {_named(sites)}." for score, sites in scores.items() if sites]
    earlier = {line["round"]: line["unscored"]["test"] for line in run.metrics if "test" in line.get("unscored", {})}
    if others := {number: sites for number, sites in earlier.items() if sites != run.unscored()}:
        sites = list(dict.fromkeys(site for sites in others.values() for site in sites))
        gaps.append(
            f"In round {first_few(others)}, the test score lacks {'some of ' * (len(sites) > 1)}{_named(sites)}."
        )
    return gaps


def _named(sites: list[str]) -> str:
    return first_few(f"client {site}" if site.isdecimal() else printable(site) for site in sites)
