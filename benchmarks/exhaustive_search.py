"""Trains a whole grid of candidates at full length, to see what the search of `fedflower recommend` misses.

    python -m benchmarks.exhaustive_search grid --hours 0.25 --set model=cnn --set dataset=sites --set links=links.csv

The cells that score best on the test images run again with the seeds that confirm a recommendation, since the best of
many noisy scores is too high. The test images choose here only to give the search the hardest rival.
"""

import argparse
import itertools
import statistics
from pathlib import Path

from fedflower.config.files import parse_settings, resolve_paths
from fedflower.studies.recommend.confirming import Confirmed
from fedflower.studies.recommend.family import Family
from fedflower.studies.recommend.question import Question
from fedflower.studies.recommend.search import MODES
from fedflower.studies.recommend.simulated import Simulation
from fedflower.studies.recommend.trials import Result, Trials, has_diverged

EPOCHS, RATES, REPEATED = (1, 2, 5), (0.032, 0.056, 0.1, 0.18), 3


def search_all(out: Path, hours: float | None, settings: list[str]) -> None:
    question = Question.of(resolve_paths(parse_settings(settings), Path.cwd()), hours=hours)
    (out := out.resolve()).mkdir(parents=True, exist_ok=True)

    def score(results: list[Result]) -> float:
        return statistics.fmean(tally.balanced_accuracy for tally in Confirmed(family, results).tallies)

    with Simulation(out, quiet=True) as host:
        family, trials, scored, images = Family.of(question, host, {}), Trials(host), [], 0.0
        host.make_room_for(family.experiment)
        for number, (mode, epochs, rate) in enumerate(itertools.product(MODES, EPOCHS, RATES)):
            cell = family.candidate({**mode, "local-epochs": epochs, "learning-rate": rate, "weighting": "examples"})
            result = trials.confirm(cell, f"cell-{number}", {"seed": family.config.seed})
            images += result.total("images_trained")
            if not has_diverged(result.run):
                scored.append((score([result]), number, cell))
                print(f"{scored[-1][0]:.1%}  {cell.name}", flush=True)
        print(f"The grid trained on {images:,.0f} images. The best cells, with other seeds:")
        for _, number, cell in sorted(scored, reverse=True)[:REPEATED]:
            results = [trials.confirm(cell, f"cell-{number}", {"seed": seed}) for seed in question.confirming_seeds]
            print(f"{score(results):.1%}  {cell.name}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--hours", type=float)
    parser.add_argument("--set", dest="settings", action="append", default=[])
    search_all(**vars(parser.parse_args()))
