"""The files of a report, and the page in a real browser."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from fedflower.base.errors import InputError
from fedflower.cli.report import report
from fedflower.config import Config
from fedflower.config.files import read_values
from fedflower.report import write_report
from fedflower.report.comparison import compare_runs
from fedflower.report.facets import facets_of
from fedflower.report.published import nearest_published, published_for
from fedflower.report.settings import settings_of
from fedflower.report.table import Column, Table
from fedflower.runs.outputs import write_outputs
from tests.support.made_up_runs import write_run

pytestmark = pytest.mark.filterwarnings("ignore:Glyph")

MARKUP = '<img src="missing.png"><script>document.title = "ran"</script>'
NOT_MATH = r"$\nonsense{$"


def snapshot(folder: Path) -> dict[Path, bytes]:
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def read_csv(file: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(file.read_text("utf-8").splitlines()))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A ring and its FedAvg partner at two sizes, with awkward names, and a run that failed."""
    folder = tmp_path_factory.mktemp("study")
    common = {"info": {"classes": [MARKUP, NOT_MATH, "猫"]}, "model": f"{NOT_MATH}:net"}
    for clients in (8, 16):
        for seed in (0, 1):
            ring = write_run(
                folder / f"runs/=ring-{clients}-{seed}", [0.2, 0.9, 0.5 + seed / 50], strategy="gossip",
                topology="ring", num_clients=clients, seed=seed, metrics={"consensus_distance": 0.1}, **common,
            )  # fmt: skip
            (ring.path / "labels.json").write_text(json.dumps({"counts": [[1, 0, 4]] * clients}))
            write_run(
                folder / f"runs/fedavg-{clients}-{seed}", [0.2, None, 0.7 + seed / 49], clients_per_round=3,
                num_clients=clients, seed=seed, metrics={"failed_clients": [5], "failures": {"5": MARKUP}}, **common,
            )  # fmt: skip
    write_run(folder / "runs/broken", [0.99], num_server_rounds=3, info={"status": "failed", "error": "Disk full"})
    (folder / "study.json").write_text(json.dumps({"title": MARKUP, "failures": {"never-began": "No such model."}}))
    (ring.path / "cka").mkdir()
    for file in (ring.path / "cka/layers.png", folder / "stability.png"):
        Image.new("RGB", (900, 300), "teal").save(file)
    before = snapshot(folder / "runs")
    assert write_report([folder], smooth=3) == folder / "report.html"
    assert snapshot(folder / "runs") == before
    return folder


def test_only_figures_with_something_to_show(study):
    assert {file.stem for file in study.glob("report/*.png")} == {
        "final-accuracy", "mode-gap", "fleet-size", "accuracy-by-round", "accuracy-by-bytes", "accuracy-by-compute",
        "training-loss", "consensus-distance", "split", "graph",
    }  # fmt: skip
    assert {file.stem for file in study.glob("report/*.tex")} == {
        "accuracy", "verdicts", "steadiness", "cost", "failures", "runs",
    }  # fmt: skip


def test_tables_hold_raw_numbers(study):
    ring = read_csv(study / "report/accuracy.csv")[0]
    assert ring["setting"] == "DFedAvg ring, 8 clients"
    names = ("final_mean", "final_sd", "final_min", "final_max", "best_mean", "last10_mean")
    assert [float(ring[name]) for name in names] == pytest.approx([0.51, 0.02 / 2**0.5, 0.5, 0.52, 0.9, 1.61 / 3])
    fedavg = read_csv(study / "report/cost.csv")[1]
    names = ("bytes_server", "bytes_total", "images_trained", "failed_turns")
    assert [float(fedavg[name]) for name in names] == [6000, 18_000, 450, 3]
    assert len(read_csv(study / "report/rounds.csv")) == 8 * 3


def test_names_stay_text_in_csv_and_latex(study):
    assert read_csv(study / "report/runs.csv")[0]["run"] == "'=ring-8-0"
    table = Table([Column("Name", "name"), Column("Gap", "gap", "{:g}".format)], [(r"[a]_\input{x} 5% & $", -0.5)])
    assert r"{[}a{]}\_\textbackslash{}input\{x\} 5\% \& \$ & $-$0.5 \\" in table.to_latex().splitlines()
    assert table.to_csv().endswith(",-0.5\r\n")


def test_page_renders_offline_in_a_browser(study):
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("no chromium on PATH")
    sync_api = pytest.importorskip("playwright.sync_api")
    address, requests, problems = (study / "report.html").as_uri(), [], []
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 375, "height": 700}, offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: problems.append(message.text))  # a blocked request shows here
        page.goto(address)
        assert page.title() == page.inner_text("h1") == MARKUP
        assert page.inner_text(".overall").startswith("Overall, FedAvg is ahead in 2 of 2 comparisons")
        assert "Disk full" in page.inner_text(".notes") and "No such model." in page.inner_text(".notes")
        assert page.locator("figure").count() == page.locator("figure .caption").count() == 10 + 2
        widths = page.evaluate("Promise.all([...document.images].map(i => i.decode().then(() => i.clientWidth)))")
        assert len(widths) >= 12 and min(widths) > 300
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        browser.close()
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert problems == []


def test_a_single_unfinished_run_gets_its_report(tmp_path):
    metrics = {"train_loss": None, "personalised_accuracy": 0.75, "client_accuracy": {"0": 0.1, "1": 0.3}}
    run = write_run(
        tmp_path / "run", [None], num_server_rounds=9, info={"status": "stopped", "data": None}, metrics=metrics
    )
    with open(run.path / "metrics.jsonl", "a") as file:
        file.write('{"round": 2, "sec')
    write_outputs(run.path, {"report/graph.png": b"of an earlier report"})
    (run.path / "report/mine.png").touch()
    page = write_report([run.path]).read_text("utf-8")
    assert "was stopped after 1 of 9 rounds" in page and "Personalised accuracy" in page
    assert {file.stem for file in run.path.glob("report/*.png")} == {"personalised-accuracy", "client-accuracy", "mine"}


def test_a_run_without_rounds_gets_its_report(tmp_path):
    run = write_run(tmp_path / "run", [], num_server_rounds=5, info={"status": "failed", "error": "No quorum."})
    assert "failed after 0 of 5 rounds: No quorum." in write_report([run.path]).read_text("utf-8")


def test_several_folders_go_to_report_and_never_into_a_run(tmp_path, monkeypatch):
    runs = [
        write_run(tmp_path / "deep/er" / str(seed), [None], seed=seed, metrics={"train_loss": None}) for seed in (0, 1)
    ]
    before = snapshot(tmp_path / "deep")
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    app.command()(report)
    result = CliRunner().invoke(app, ["deep", "deep/er/0"])
    assert result.output == f"Report: {tmp_path / 'report/report.html'}\n"
    assert len(read_csv(tmp_path / "report/report/runs.csv")) == 2
    for folders, out in (([tmp_path / "deep"], runs[0].path), ([runs[0].path], runs[1].path / "below")):
        with pytest.raises(InputError, match="inside the run"):
            write_report(folders, out)
    assert snapshot(tmp_path / "deep") == before


def test_bad_folders_get_a_message_and_no_files(tmp_path):
    with pytest.raises(InputError, match="is not a folder"):
        write_report([tmp_path / "typo"])
    with pytest.raises(InputError, match="holds no run"):
        write_report([tmp_path])
    run = write_run(tmp_path / "run")
    (run.path / "metrics.jsonl").write_text('{"round": 1}\n{"round": 2, "te\n')
    with pytest.raises(InputError, match="line 2, is damaged"):
        write_report([run.path])
    assert not list(run.path.glob("report*"))


def test_a_large_sweep_is_faceted(tmp_path):
    runs = [
        write_run(tmp_path / f"{epochs}-{size}-{count}", local_epochs=epochs, batch_size=size, clients_per_round=count)
        for epochs in (5, 20)
        for size in (10, 20, 40)
        for count in range(1, 10)
    ]
    facets = facets_of(compare_runs(runs))
    assert [len(facet.lines) for facet in facets] == [9] * 6
    assert (facets[0].title, facets[0].lines[0].label) == ("local-epochs 5, batch-size 10", "FedAvg-1")


MODES = {
    "dataset": "cifar10", "model": "resnet18-gn", "num-server-rounds": 1000, "augment": "crop-flip", "batch-size": 40,
    "dirichlet-disjoint": False,
}  # fmt: skip
RING = {**MODES, "strategy": "gossip", "topology": "ring"}
VIT = {
    "dataset": "cifar10", "model": "vit-small", "normalization": "half", "partition": "labels", "fraction-train": 1,
    "num-clients": 20, "num-server-rounds": 100, "local-epochs": 1, "batch-size": 32, "augment": "resized-crop",
    "optimizer": "adamw", "learning-rate": 1e-5, "weight-decay": 0.05, "lr-schedule": "cosine", "clip-norm": 1,
    "keep-optimizer": True,
}  # fmt: skip


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (RING, 59.20),
        ({**RING, "num-clients": 350, "samples-per-client": 100}, 44.54),
        ({**MODES, "fraction-train": 0.1}, 75.48),
        ({**MODES, "num-clients": 500, "local-epochs": 20, "clients-per-round": 18}, 71.49),
        (VIT, 95.68),
        ({**VIT, "samples-per-client": 500}, 86.20),
        ({**RING, "batch-size": 20}, None),
        ({**RING, "num-server-rounds": 999}, None),
        ({**RING, "num-clients": 350}, None),
        ({**RING, "gossip-steps": 2}, None),
        ({**RING, "model": "cnn"}, None),
        ({**MODES, "clients-per-round": 8}, None),
        ({**VIT, "pretrained": False}, None),
        ({**VIT, "fraction-train": 0.5}, None),
    ],
)
def test_published_values_need_every_setting_to_match(values, expected):
    found = published_for(settings_of(Config.parse(values)))
    assert (found and found.percent) == expected


def test_published_values_are_labelled_and_cited(tmp_path):
    run = write_run(tmp_path / "run", [None] * 999 + [0.58], **{**RING, "num_clients": 100})
    page = write_report([run.path]).read_text("utf-8")
    assert all(text in page for text in ("Published, %", "59.20", "58.00", "Which mode is better"))


@pytest.mark.parametrize(
    ("changes", "images", "difference"),
    [
        ({}, 50_000, "a local copy"),
        ({"lr-decay": 0.99}, 50_000, "lr-decay is 0.99, not 0.998"),
        ({"lr-decay": 0.99, "clip-norm": 1.0}, 50_000, None),
        ({"local-rule": "fedprox"}, 50_000, None),
        ({}, 40_000, None),
    ],
)
def test_a_local_copy_and_a_near_miss_get_the_published_value_with_the_difference(changes, images, difference):
    classes = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
    info = {"classes": classes, "image_size": 32, "data": {"train_images": images, "test_images": 10_000}}
    cell = {"num-clients": 500, "clients-per-round": 3, "batch-size": 40, "dataset": "/data/copy"}
    found = nearest_published(settings_of(Config.parse(read_values("cifar10-fedavg") | cell | changes)), info)
    assert (found.percent == 63.33 and difference in found.difference) if difference else found is None
