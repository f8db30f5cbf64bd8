"""Count how often reports name honest and faulty clients: python scripts/outlier_rates.py STUDY..."""

import sys
from collections import Counter
from pathlib import Path

from fedflower.report.finding import find_runs
from fedflower.report.outliers import outliers_of


def main(folders: list[Path]) -> None:
    named, every = Counter[tuple[float, str]](), Counter[tuple[float, str]]()
    for run in find_runs(folders).runs:
        found = {outlier.client for outlier in outliers_of(run)}
        for client in range(run.config.num_clients if run.status == "finished" else 0):
            kind = run.config.dirichlet_alpha, run.config.fault_of(client) or "honest"
            every[kind] += 1
            named[kind] += client in found
    for alpha, fault in sorted(every):
        print(f"Dirichlet {alpha}, {fault}: {named[alpha, fault]} of {every[alpha, fault]} named")


if __name__ == "__main__":
    main([Path(name).resolve() for name in sys.argv[1:]])
