"""What a reader must know about one run before trusting its numbers."""

from fedflower.base.text import counted, printable
from fedflower.report.outliers import outliers_of
from fedflower.runs.reader import Run

_MOST_NAMED = 12


def run_warnings(run: Run) -> list[str]:
    warnings = []
    if not run.has_learned:
        *_, majority = run.curve("majority_accuracy").values()
        warnings.append(
            f"The model is no better than always guessing the commonest class, which scores {majority:.1%}."
        )
    if idle := sorted({client for line in run.metrics for client in line.get("idle_clients", ())}):
        warnings.append(f"{counted(len(idle), 'client')} trained on nothing: {named(run, idle)}.")
    if untrained := [str(line["round"]) for line in run.metrics if line.get("trained") is False]:
        warnings.append(f"Nobody trained in {counted(len(untrained), 'round')}: {listed(untrained)}.")
    outliers = outliers_of(run)
    for certainty in ("very likely", "possibly"):
        if clients := [outlier.client for outlier in outliers if outlier.certainty == certainty]:
            who = f"{'Client' if len(clients) == 1 else 'Clients'} {named(run, clients)}"
            warnings.append(f"{who} stood out from the rest: {certainty} a fault. The report gives the signs.")
    for change in run.info.get("earlier_plugins", ()):
        warnings.append(f"The code of {change['plugin']} changed after round {change['until_round']}.")
    return warnings


def named(run: Run, clients: list[int]) -> str:
    return listed([printable(run.client_name(client)) for client in clients])


def listed(items: list[str]) -> str:
    return ", ".join(items[:_MOST_NAMED]) + (
        f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    )
