"""The tables of scores. Each column says which images it is from."""

from collections.abc import Sequence

from fedflower.base.machine import in_bytes
from fedflower.report.comparison import Comparison
from fedflower.report.digest import VALIDATION_SCORES
from fedflower.report.groups import Group, varying_keys
from fedflower.report.spread import Spread
from fedflower.report.table import Cell, Column, Table, count, percent, points
from fedflower.report.tuning import key_column
from fedflower.report.verdict import VERDICT_WORDS, Duel, scores_of

SETTING = Column("Setting", "setting")
_SEEDS = Column("Seeds", "seeds", count)
_DIFFERENCE = Column("Difference [95% interval]", "difference", points)
_VERDICT = Column("Verdict", "verdict")
_OTHER_ROUNDS = {"final": "Test, last model, %", "best": "Test, best round, %", "last10": "Test, last 10 rounds, %"}


def accuracy_table(comparison: Comparison) -> Table:
    """A row per setting, with its verdict where no setting has several."""
    groups, duels = comparison.groups, comparison.duel_by_rival
    tuned = list(dict.fromkeys(key for group in groups for key in group.tuned))
    varying = [key for key in varying_keys([g.all_settings for g in groups]) if key not in (*tuned, "topology-data")]
    any_diverged = any(group.diverged for group in groups)
    any_imbalanced = any(group.metric != "test_accuracy" for group in groups)
    columns = [
        SETTING,
        *map(key_column, tuned),
        _SEEDS,
        Column("Diverged", "diverged", count, csv_only=not any_diverged),
        Column("Test accuracy, %", "accuracy", percent),
        Column("Test balanced accuracy, %", "balanced_accuracy", percent),
        Column("Test personalised, last model, %", "personalised_final", percent),
        Column("Against", "against", csv_only=len({duel.baseline for duel in duels.values()}) < 2),
        _DIFFERENCE,
        _VERDICT,
        *(Column(name, name, csv_only=True) for name in ("score", *_OTHER_ROUNDS, "selected")),
        *(key_column(key, csv_only=True) for key in varying),
    ]
    baselines, rows = {duel.baseline for duel in duels.values()}, list[Sequence[Cell]]()
    for group in groups:
        duel, values = duels.get(group), group.all_settings | group.tuned
        rows.append(
            (
                group.label,
                *map(values.get, tuned),
                len(group.runs),
                len(group.diverged),
                group.score("test_accuracy"),
                group.score("balanced_accuracy") if any_imbalanced else None,
                group.accuracy("final", "personalised_accuracy"),
                duel.baseline.label if duel else None,
                duel.difference if duel else None,
                VERDICT_WORDS[duel.finding] if duel else "baseline" if group in baselines else None,
                group.score(),
                *map(group.accuracy, _OTHER_ROUNDS),
                group.score("test_accuracy") if group.selects else None,
                *map(values.get, varying),
            )
        )
    caption = f"Scores of {which_model(groups)}, on the test images. Under gossip that is the mean model."
    if any(len(group.runs) > 1 for group in groups):
        caption += " A cell is the mean ± the standard deviation over seeds."
    caption += " A seed that diverged counts with the score of a random guess." * any_diverged
    return Table(columns, rows, caption + _how_differences_are_taken(list(duels.values())))


def terminal_table(comparison: Comparison) -> Table:
    """The scores, with the costs in place of the verdicts, which follow as sentences."""
    table = accuracy_table(comparison)
    costs = [
        Column("Busiest node, per round", "bytes_busiest_node", in_bytes),
        Column("All traffic", "bytes_total", in_bytes),
        Column("Images trained", "images_trained", count),
    ]
    rows = [
        (*row, *(cost or None for cost in (g.busiest_node, g.total("bytes_total"), g.total("images_trained"))))
        for row, g in zip(table.rows, comparison.groups, strict=True)
    ]
    return Table([*table.columns, *costs], rows).without("verdict", "against").for_reading()


def verdict_table(duels: Sequence[Duel]) -> Table:
    columns = [
        SETTING,
        Column("Against", "against"),
        _SEEDS,
        Column("Test score, %", "score", percent),
        Column("The other's test score, %", "score_of_the_other", percent),
        _DIFFERENCE,
        _VERDICT,
    ]
    rows = [
        (
            *(duel.rival.label, duel.baseline.label, len(duel.pairs), *scores_of(duel.rival, duel.baseline)),
            *(duel.difference, "; ".join([VERDICT_WORDS[duel.finding], *duel.divergences])),
        )
        for duel in duels
    ]
    return Table(columns, rows, "Each comparison, on the test images." + _how_differences_are_taken(duels))


def other_rounds_table(groups: Sequence[Group]) -> Table:
    columns = [SETTING, *(Column(heading, name, percent) for name, heading in _OTHER_ROUNDS.items())]
    rows = [(group.label, *map(group.accuracy, _OTHER_ROUNDS)) for group in groups if group.accuracy()]
    caption = "How steady the test accuracy is. The best round is picked on the test images, so it flatters."
    return Table(columns, rows, caption)


def validation_table(groups: Sequence[Group]) -> Table:
    columns = [
        SETTING,
        Column("Validation accuracy, %", "validation_accuracy", percent),
        Column("Validation balanced accuracy, %", "validation_balanced_accuracy", percent),
        Column("Validation loss", "validation_loss", lambda spread: f"{spread.mean:.4g}"),
        Column("Chosen round", "best_round", lambda spread: count(spread.mean)),
    ]
    rows = [
        (
            group.label,
            *(group.accuracy("selected", name) for name in VALIDATION_SCORES),
            Spread(tuple(run.best_round or 0 for run in group.completed)),
        )
        for group in groups
        if group.selects
    ]
    caption = "Scores of the chosen model on the validation images. Choose between settings here, and not by the test."
    return Table(columns, rows, caption)


def run_table(comparison: Comparison) -> Table:
    columns = [
        Column("Run", "run"),
        SETTING,
        Column("Status", "status"),
        Column("Seed", "seed", "{:d}".format),
        Column("Rounds", "rounds", count),
        Column("Validation score, %", "validation_score", percent),
        Column("Test score, %", "score", percent),
        *(Column(name, name, csv_only=True) for name in _OTHER_ROUNDS),
    ]
    rows: list[Sequence[Cell]] = []
    for group in comparison.groups:
        scores, validation = group.by_seed(), f"validation_{group.metric.removeprefix('test_')}"
        for run in group.runs:
            status, found = ("diverged", {}) if run in group.diverged else (run.status, run.accuracy())
            validated = run.accuracy(validation).get("selected") if found else None
            facts = (run.path.name, group.label, status, run.config.seed, run.rounds_done)
            rows.append((*facts, validated, scores.get(run.config.seed), *map(found.get, _OTHER_ROUNDS)))
    for run in comparison.left_out:
        rows.append((run.path.name, "left out", run.status, run.config.seed, run.rounds_done, *[None] * 5))
    return Table(columns, rows if len(rows) > 1 else [], "Each run, before any mean.")


def which_model(groups: Sequence[Group]) -> str:
    selecting = [group.selects for group in groups if group.completed]
    if not any(selecting):
        return "the last model"
    return "the model that validation chose" + ("" if all(selecting) else ", or else the last one")


def _how_differences_are_taken(duels: Sequence[Duel]) -> str:
    if not duels:
        return ""
    most = max(duel.comparisons for duel in duels)
    corrected = f", widened by Bonferroni's rule for {'up to ' * any(d.comparisons < most for d in duels)}{most}"
    return (
        " A difference is in points, and is taken seed by seed. Its interval is Student's"
        f"{f'{corrected} comparisons with one setting' * (most > 1)}."
    )
