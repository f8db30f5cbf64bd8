"""`fedflower partition`."""

import json

import typer
from typer.testing import CliRunner

from fedflower.cli.partition import partition
from tests.support.data_sets import write_images


def test_partition_prints_and_draws_names_as_plain_text(root, tmp_path):
    write_images(root, "north/[red]cat/1.png north/$x^$/2.png south/$x^$/3.png")
    app = typer.Typer()
    app.command()(partition)
    keys = [f"--set={key}" for key in (f"dataset={root}", "partition=natural", "num-clients=2", "test-share=0")]
    shown = CliRunner().invoke(app, [*keys, "--plot", str(tmp_path / "split.png")], catch_exceptions=False).stdout
    assert "[red]cat" in shown
    assert "2 clients, 1 to 2 images each" in shown
    assert (tmp_path / "split.png").read_bytes().startswith(b"\x89PNG")
    summary = json.loads(CliRunner().invoke(app, [*keys, "--json"]).stdout)
    assert (summary["clients"], summary["label_counts"]) == (["north", "south"], [[1, 1], [1, 0]])


def test_partition_shows_what_was_taken_for_what_and_where_every_row_went(root):
    write_images(root, "p/0.png p/1.png p/2.png p/3.png p/4.png")
    rows = ["0,cat,train,7", "1,dog,train,7", "2,cat,val,8", "3,dog,test,9", "4,,test,9"]
    (root / "t.csv").write_text("\n".join(["id,label,usage,age", *rows]))
    app = typer.Typer()
    app.command()(partition)
    keys = [f"--set=dataset={root}", "--set=num-clients=2"]
    summary = json.loads(CliRunner().invoke(app, [*keys, "--json"], catch_exceptions=False).stdout)
    taken = {
        "images": "column 'id'",
        "labels": "column 'label'",
        "splits": "column 'usage'",
        "unused columns": "'age'",
        "image folders": "'p'",
        "training images": "t.csv where usage is train",
        "test images": "t.csv where usage is test",
    }
    assert taken.items() <= summary["taken"].items()
    assert (summary["rows_read"], summary["train_images"], summary["test_images"], len(summary["skipped"])) == (
        5,
        2,
        1,
        2,
    )
    shown = " ".join(CliRunner().invoke(app, keys).stdout.split())
    assert all(f"{role} {what}" in shown for role, what in taken.items())
    assert "5 rows read = 2 training + 1 test + 2 left out" in shown
    assert "2.png: in the unused validation split" in shown
