"""What a reader must know about one run before trusting its numbers."""

from fedflower.base.text import counted, first_few, printable
from fedflower.report.outliers import Outlier, outliers_of
from fedflower.runs.gaps import score_gaps
from fedflower.runs.reader import Run

MISSES_CLASSES = "The last model gets no test image right in"
_MOST_NAMED = 12


def run_warnings(run: Run, outliers: list[Outlier] | None = None) -> list[str]:
    """Give the run's `outliers` if they are at hand."""
    warnings = score_gaps(run)
    if not run.has_learned:
        by = " by balanced accuracy" if run.metric == "balanced_accuracy" else ""
        warnings.append(
            f"The model is no better than always guessing the commonest class, which scores {run.majority:.1%}{by}."
        )
    if scores := run.scores():
        if missed := [printable(run.info["classes"][label]) for label, hit in scores.tally.recalls.items() if not hit]:
            share = f"{len(missed)} of {len(scores.tally.recalls)} classes"
            warnings.append(f"{MISSES_CLASSES} {share}: {listed(missed)}.")
        if run.status == "finished" and scores.round != run.last_round:
            warnings.append(f"The scores are those of round {scores.round}, and the model is round {run.last_round}'s.")
    if run.traits.isolated:
        warnings.append(
            "Each client trained alone. The scores are means over all their models, and the stored model is that of "
            "the client with the most images."
        )
    if idle := sorted({client for line in run.metrics for client in line.get("idle_clients", ())}):
        warnings.append(f"{counted(len(idle), 'client')} trained on nothing: {named(run, idle)}.")
    if untrained := [str(line["round"]) for line in run.metrics if line.get("trained") is False]:
        warnings.append(f"Nobody trained in {counted(len(untrained), 'round')}: {listed(untrained)}.")
    outliers = outliers_of(run) if outliers is None else outliers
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
    return first_few(items, _MOST_NAMED)
