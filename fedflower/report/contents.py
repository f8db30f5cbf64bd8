"""What a report says, and in which order."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedflower.base.machine import in_bytes, in_time
from fedflower.report import breakdown, pictures, privacy, results, tables, timing, trends
from fedflower.report.colours import colours_of
from fedflower.report.comparison import Comparison, describe_unfinished
from fedflower.report.curves import CURVES, by_metric, client_accuracy_chart, curve_chart
from fedflower.report.drawing import Chart
from fedflower.report.facets import facets_by_setting, facets_of
from fedflower.report.finding import Found
from fedflower.report.groups import Group
from fedflower.report.table import Table, count
from fedflower.report.tuning import tuning_table
from fedflower.report.verdict import shared_metric
from fedflower.runs.reader import Run


@dataclass(frozen=True)
class Section:
    """Tables and charts go by their file names. Those with nothing to show stay, so that old files can be removed."""

    title: str
    tables: dict[str, Table] = field(default_factory=dict)
    charts: dict[str, Chart | None] = field(default_factory=dict)
    borrowed: Sequence[Chart] = ()
    """Pictures that already have a file elsewhere."""
    statements: dict[str, str] = field(default_factory=dict)
    only_files: dict[str, Table] = field(default_factory=dict)
    """Tables that would repeat what the page says."""


@dataclass(frozen=True)
class Contents:
    title: str
    subtitle: str
    headline: dict[str, str]
    verdicts: list[str]
    notes: list[str]
    sections: list[Section]
    settings: dict[str, str]
    environment: dict[str, str]


def gather(
    found: Found,
    comparison: Comparison,
    folders: Sequence[Path],
    smooth: int,
    target: float | None = None,
) -> Contents:
    groups, runs = comparison.groups, [run for group in comparison.groups for run in group.runs]
    unfinished = [run for group in groups for run in group.completed if run.status != "finished"]
    notes = [*map(describe_unfinished, unfinished), *comparison.notes, *found.notes]
    return Contents(
        title=_title(found, groups),
        subtitle=_subtitle(groups, runs),
        headline=_headline(groups[0]) if len(groups) == 1 else {},
        verdicts=comparison.verdicts,
        notes=notes,
        sections=_sections(comparison, runs, folders, smooth, target),
        settings=tables.shared_settings(groups),
        environment=_environment(runs),
    )


def _sections(
    comparison: Comparison, runs: Sequence[Run], folders: Sequence[Path], smooth: int, target: float | None
) -> list[Section]:
    groups, facets, colours = comparison.groups, facets_of(comparison), colours_of(comparison.groups)
    gossip = [group for group in groups if group.mode.uses_graph]
    metric = shared_metric(*groups)

    def curves(*names: str) -> dict[str, Chart | None]:
        return {name: curve_chart(by_metric(CURVES[name], metric), facets, smooth) for name in names}

    # On its own, a setting's curve by compute is its curve by round again.
    by_compute = curves("accuracy-by-compute")["accuracy-by-compute"] if len(groups) > 1 else None
    consensus = curve_chart(
        CURVES["consensus-distance"],
        facets_by_setting(gossip, colours) if comparison.bandwidth_duels else facets,
        smooth,
    )
    verdicts = {"verdicts": results.verdict_table(comparison.all_duels)}
    return [
        Section("Stability", borrowed=pictures.stability_charts(folders)),
        Section(
            "Accuracy",
            {
                "accuracy": results.accuracy_table(comparison),
                **({} if comparison.duel_by_rival else verdicts),
                "published": tables.published_table(groups),
            },
            {
                "final-accuracy": trends.final_accuracy_chart(groups, metric),
                "participation": trends.participation_chart(groups, metric),
                "mode-gap": trends.mode_gap_chart(comparison.bandwidth_duels, colours),
                "fleet-size": trends.fleet_size_chart(groups, metric),
                **curves("accuracy-by-round", "personalised-accuracy"),
                "client-accuracy": client_accuracy_chart(groups),
                **curves("accuracy-by-bytes"),
                "accuracy-by-compute": by_compute,
            },
            only_files=verdicts,
        ),
        Section("Tuning", {"tuning": tuning_table(comparison.tunings)}),
        Section("Validation", {"validation": results.validation_table(groups)}),
        Section(
            "Classes",
            {"balance": breakdown.balance_table(groups), "recall": breakdown.recall_table(groups)},
            {"confusion": breakdown.confusion_chart(groups)},
        ),
        Section("Sites", {"sites": breakdown.site_table(groups, metric)}),
        Section("Time", {"time": timing.time_table(groups, metric, target)}, curves("accuracy-by-time")),
        Section("Privacy", {"privacy": privacy.privacy_table(groups)}, statements=privacy.privacy_facts(groups)),
        Section("Outliers", {"outliers": tables.outlier_table(groups)}),
        Section("Cost", {"cost": tables.cost_table(groups), "failures": tables.failure_table(groups)}),
        Section(
            "Training",
            {"steadiness": results.other_rounds_table(groups)},
            charts={**curves("test-loss", "training-loss", "generalization-gap"), "consensus-distance": consensus},
            borrowed=pictures.cka_charts(runs),
        ),
        Section(
            "Set-up",
            {"settings": tables.settings_table(groups)},
            {"split": pictures.split_chart(groups), "graph": pictures.graph_chart(groups)},
        ),
        Section("Runs", {"runs": results.run_table(comparison)}),
    ]


def _title(found: Found, groups: Sequence[Group]) -> str:
    if len(found.titles) == 1:
        return found.titles[0]
    return groups[0].label if len(groups) == 1 else f"{len(groups)} settings compared"


def _subtitle(groups: Sequence[Group], runs: Sequence[Run]) -> str:
    shared = tables.shared_settings(groups)
    shared |= {key: Path(shared[key]).name for key in ("dataset", "partition") if key in shared}
    wording = {
        "dataset": "{}",
        "model": "{}",
        "partition": "{} split",
        "num-clients": "{} clients",
        "num-server-rounds": "{} rounds",
    }
    parts = [text.format(shared[key]) for key, text in wording.items() if key in shared]
    parts = [part.removesuffix("s") if part in ("1 clients", "1 rounds") else part for part in parts]
    return " · ".join([runs[0].path.name if len(runs) == 1 else f"{len(runs)} runs", *parts])


def _headline(group: Group) -> dict[str, str]:
    is_imbalanced = group.metric != "test_accuracy"
    of = ", chosen model" * group.selects
    accuracies = {
        f"Test balanced accuracy{of}": group.score() if is_imbalanced else None,
        f"Test accuracy{of}": group.score("test_accuracy"),
        "Personalised accuracy": group.accuracy("final", "personalised_accuracy"),
    }
    return {
        **{name: f"{spread.mean:.1%}" for name, spread in accuracies.items() if spread},
        "All traffic": in_bytes(group.total("bytes_total")),
        "Images trained": count(group.total("images_trained")),
        "Time": in_time(group.total("seconds")),
        **({"Time on these links": in_time(group.total("simulated_seconds"))} if timing.is_timed(group) else {}),
    }


def _environment(runs: Sequence[Run]) -> dict[str, str]:
    """Each fact once, or all its values where the runs differ."""
    values: dict[str, dict[str, None]] = {}
    for run in runs:
        info, hardware = run.info, run.info.get("hardware") or {}
        facts = {
            "classes": ", ".join(map(str, info.get("classes") or ())),
            **{key.replace("_", " "): value for key, value in (info.get("data") or {}).items()},
            "parameters": info.get("parameters") and count(info["parameters"]),
            "model size": info.get("model_bytes") and in_bytes(info["model_bytes"]),
            **{key: hardware.get(key) for key in ("cpu", "cores", "workers")},
            "memory": hardware.get("memory_bytes") and in_bytes(hardware["memory_bytes"]),
            "gpus": ", ".join(hardware.get("gpus") or ()),
            **(info.get("versions") or {}),
        }
        for name, value in facts.items():
            if value:
                values.setdefault(name, {})[str(value)] = None
    return {name: "; ".join(distinct) for name, distinct in values.items()}
