"""No command deletes or replaces a file that fedflower did not write, or that has been changed since."""

import os
import shutil

import pytest
from typer.testing import CliRunner

from fedflower.base.errors import InputError
from fedflower.cli import app
from fedflower.report import write_report
from fedflower.runs import outputs
from fedflower.runs.outputs import RECORD_FILE, write_outputs
from tests.support import in_process
from tests.support.made_up_runs import write_run
from tests.support.real_flower import SMALL, snapshot


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def test_a_report_spares_the_files_of_a_paper(tmp_path):
    run, paper = write_run(tmp_path / "run"), tmp_path / "paper"
    put(paper, "report/sites.csv", "report/accuracy.tex")
    before = snapshot(paper)
    with pytest.raises(InputError, match=r"changed since: report/accuracy.tex\. Move"):
        write_report([run.path], paper)
    assert snapshot(paper) == before

    (paper / "report/accuracy.tex").unlink()
    write_report([run.path], paper)
    assert (paper / "report/sites.csv").read_text() == "mine"
    assert "tabular" in (paper / "report/accuracy.tex").read_text()


def test_a_report_of_an_earlier_release_is_kept_aside_and_drawn_again(tmp_path):
    run = write_run(tmp_path / "run")
    put(run.path, "report/accuracy.tex", "report/time.csv", "report/notes.txt", "report/sites.csv")
    (run.path / "report.html").write_text("<footer>Written by fedflower. The folder")
    os.utime(run.path / "report/sites.csv", (2**32, 2**32))  # added after that report
    write_report([run.path])
    kept = {str(file.relative_to(run.path / "earlier")) for file in snapshot(run.path / "earlier")}
    assert kept == {"report.html", "report/accuracy.tex", "report/time.csv"}
    assert "tabular" in (run.path / "report/accuracy.tex").read_text()
    assert {(run.path / "report" / name).read_text() for name in ("notes.txt", "sites.csv")} == {"mine"}


def test_only_unchanged_files_of_our_own_are_replaced_or_removed(tmp_path):
    write_outputs(first := tmp_path / "first", {"a": b"1", "b": b"1", "c": b"1", "d": b"1"})
    folder = shutil.copytree(first, tmp_path / "copy")
    put(folder, "c", "d")
    write_outputs(folder, {"a": b"2", "b": None, "c": None})
    assert {file.name: file.read_text() for file in folder.glob("?")} == {"a": "2", "c": "mine", "d": "mine"}
    (folder / "link").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"since: d, link\."):
        write_outputs(folder, {"a": b"3", "d": b"3", "link": b"3"})
    assert (folder / "a").read_text() == "2"


def test_an_interrupted_write_can_be_repeated(tmp_path, monkeypatch):
    write_outputs(tmp_path, {"a": b"1", "b": b"1"})
    write = outputs.write_bytes
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(outputs, "write_bytes", lambda file, content: write(file, content) if file.name == "a" else 1 / 0)
        write_outputs(tmp_path, {"a": b"2", "b": b"2"})
    write_outputs(tmp_path, {"a": b"3", "b": b"3"})
    assert {file.name for file in tmp_path.iterdir()} == {"a", "b", RECORD_FILE}
    assert (tmp_path / "a").read_text() + (tmp_path / "b").read_text() == "33"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    kept = {"num-server-rounds": 1, "keep-rounds": "1", "fraction-train": 1.0}
    return in_process.run(tmp_path_factory.mktemp("trained"), SMALL | kept).path


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("topology ring --clients 5 --draw graph.svg", "graph.svg"),
        ("partition --plot split.png", "split.png"),
        ("evaluate .", "evaluation/classes.csv"),
        ("cka . --batches 1", "cka/round-1-layers.csv"),
        ("export . --out model.onnx", "model.onnx"),
        ("compare --dry-run --out study", "study/study.json"),
    ],
)
def test_every_command_that_writes_refuses_a_file_of_the_users(trained, tmp_path, monkeypatch, words, name):
    monkeypatch.chdir(folder := shutil.copytree(trained, tmp_path / "run"))
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text('{"mine": true}')
    before = snapshot(folder)
    with pytest.raises(InputError, match=r"fedflower did not write|holds no study"):
        command(*words.split())
    assert snapshot(folder) == before


def test_resuming_keeps_the_comments_in_a_runs_config(tmp_path):
    def fail_once(message, answer):
        if (tmp_path / "config.toml").exists():
            raise KeyboardInterrupt
        return answer(message)

    with pytest.raises(KeyboardInterrupt):
        in_process.run(tmp_path, SMALL | {"num-server-rounds": 1}, intercept=fail_once)
    (tmp_path / "config.toml").write_text("# for table 2\n" + (tmp_path / "config.toml").read_text())
    assert in_process.resume(tmp_path).status == "finished"
    assert (tmp_path / "config.toml").read_text().startswith("# for table 2\n")
