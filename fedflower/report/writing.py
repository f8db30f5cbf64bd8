"""Write a report's files."""

from collections.abc import Sequence
from copy import copy
from pathlib import Path

from fedflower.base.errors import InputError
from fedflower.clock.links import LinkTable
from fedflower.report.comparison import compare_runs
from fedflower.report.digest import Digest
from fedflower.report.finding import find_runs, is_run
from fedflower.report.recommendation import QUESTION_FILE
from fedflower.report.rounds import rounds_csv
from fedflower.report.timing import retimed
from fedflower.runs.outputs import write_outputs
from fedflower.runs.reader import Run


def write_report(
    folders: Sequence[Path],
    out: Path | None = None,
    smooth: int = 0,
    baseline: str = "",
    links: Path | None = None,
    target: float | None = None,
) -> Path:
    """Write `report.html` and the folder `report` into `out`, and return the page's path.

    Each of `folders` is a run, or holds runs at any depth. `out` defaults to the folder itself, and to ./report when
    there are several. `smooth` is the width in rounds of a Hann window over the curves; tables stay raw.
    `baseline` names the method against which all others get a verdict. `links` is a table that takes the place of the
    runs' own, and `target` the score in 0..1 whose time is reported.
    """
    # Here, so that `fedflower.report.comparison` can be imported without matplotlib.
    from fedflower.report.contents import gather
    from fedflower.report.page import render_page

    if smooth < 0:
        raise InputError(f"smooth = {smooth}: give a number of rounds, or 0 for none.")
    if target is not None and not 0 < target <= 1:
        raise InputError(f"target = {target:g} must be a share above 0 and up to 1, such as 0.8.")
    folders = list(dict.fromkeys(Path(folder).expanduser().resolve() for folder in folders))
    if not folders:
        raise InputError("Give at least one folder to report on.")
    found = find_runs(folders)
    if not out and len(folders) == 1 and (folders[0] / QUESTION_FILE).exists():
        out = folders[0] / "runs"  # the page at the top is the answer of `fedflower recommend`
    out = Path(out or (folders[0] if len(folders) == 1 else "report")).expanduser().resolve()
    _check_destination(out, found.runs)
    if links:
        speeds = LinkTable.read(links)
        found.runs = [Digest(retimed(copy(run), speeds)) for run in found.runs]
    comparison = compare_runs(found.runs, baseline)
    contents = gather(found, comparison, folders, smooth, target)

    files: dict[str, bytes | None] = {"rounds.csv": rounds_csv(comparison.groups)}
    for section in contents.sections:
        for name, chart in section.charts.items():
            files[f"{name}.png"] = chart.sheet if chart else None
            files[f"{name}.pdf"] = chart.pdf if chart else None
        for name, table in (section.tables | section.only_files).items():
            files[f"{name}.csv"] = _encoded(table.to_csv()) if table.rows else None
            files[f"{name}.tex"] = _encoded(table.for_reading().to_latex()) if table.rows else None
    # None removes an earlier report's file, which would pass for a part of this one.
    files = {f"report/{name}": content for name, content in files.items()}
    files["report.html"] = _encoded(render_page(contents))
    try:
        write_outputs(out, files, ("report.html", b"<footer>Written by fedflower"))
    except OSError as error:
        raise InputError(f"Cannot write the report in {out}: {error}. Choose another folder with --out.") from None
    return out / "report.html"


def _check_destination(out: Path, runs: Sequence[Run]) -> None:
    own = runs[0].path if len(runs) == 1 else None
    for folder in (out / "report", out, *out.parents):
        if is_run(folder) and folder != own:
            raise InputError(
                f"The report would be written inside the run {folder}, which is only for that run's own report. "
                "Choose another folder with --out."
            )


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")  # a folder's name need not be valid Unicode
