"""The policy file, and `fedflower site approve`, `log`, `status` and `erase`."""

import os
import re
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fedflower.base import plugins
from fedflower.base.errors import InputError
from fedflower.cli.site import app
from fedflower.client.approved_code import load_only
from fedflower.fleet.policy import EXAMPLE, Policy, read_policy
from fedflower.site import device as device_module
from fedflower.site.log import SiteLog
from tests.support.installed_site import RUN_ID, changed

NET = b"from site_layers import WIDTH\n\ndef build(classes):\n    return WIDTH\n"
SETTINGS = {"model": "site_net:build"}


def test_the_example_policy_is_the_default_and_its_comments_are_valid(tmp_path):
    (file := tmp_path / "policy.toml").write_text(EXAMPLE)
    assert read_policy(file) == read_policy(tmp_path / "missing") == Policy()
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_bytes(EXAMPLE.replace("# dp-", "dp-").replace("\n", "\r\n").encode(encoding))
        assert (read_policy(file).dp_epsilon, read_policy(file).dp_delta) == (8, 1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("least-image = 5", "unknown key 'least-image'. Did you mean 'least-images'"),
        ("least_images = 5", "unknown key 'least_images'"),
        ('folders = "/srv"', "folders: Input should be a valid list"),
        ('folders = [""]', "must be an absolute path"),
        ("folders = [/srv]", "not valid TOML"),
        ("least-sites = 0", "least-sites: Input should be greater"),
        ("dp-epsilon = nan", "dp-epsilon"),
        ("dp-delta = 1e-6", "needs dp-epsilon"),
        ('plugins."a:b" = "yes"', "plugins.a:b"),
    ],
)
def test_a_faulty_policy_is_named_and_allows_nothing(site, text, message):
    site.installed.policy_file.write_text(text)
    with pytest.raises(InputError, match=message):
        site.command("status")
    assert "allows nothing" in site.ask()


def test_a_link_to_a_missing_policy_allows_nothing(site):
    site.installed.policy_file.symlink_to("gone")
    assert "allows nothing" in site.ask()


@pytest.fixture
def bring(site):
    def bring(**modules):
        for name, source in modules.items():
            site.bundle = changed(site.bundle, f"{name}.py", lambda _, source=source: source)

    bring(site_net=NET, site_layers=b"WIDTH = 7  # \x1b[2K\n", unrelated=b"SECRET = 1")
    return bring


@pytest.fixture
def load(site, monkeypatch):
    """Imports a plug-in as the trainer of the latest message would."""
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def load(spec):
        approved = site.passed_on[-1][1]
        monkeypatch.setattr(plugins, "guards", [])
        load_only(approved["pins"], Path(approved["copies"]))
        return plugins.load_object(spec, "model")

    yield load
    for name in [name for name in sys.modules if name.startswith("site_")]:
        del sys.modules[name]


def test_approval_shows_and_pins_all_that_would_run(site, bring, load):
    site.installed.policy_file.write_text("least-sites = 2  # agreed with legal\n")
    assert "not approved" in site.ask(SETTINGS)
    shown = site.command("approve", input="n\n")
    assert "def build" in shown and "WIDTH = 7  # ?[2K" in shown and "SECRET" not in shown
    assert "not approved" in site.ask(SETTINGS)

    site.command("approve", input="y\n")
    assert site.ask(SETTINGS) == ""
    assert load("site_net:build")(2) == 7
    with pytest.raises(InputError, match="site_layers:WIDTH is not approved"):
        load("site_layers:WIDTH")

    bring(site_layers=b"WIDTH = 8\n")
    assert "has changed" in site.ask(SETTINGS)
    site.command("approve", "site_net:build", "--yes")
    assert site.ask(SETTINGS) == ""
    assert re.fullmatch(r'.* legal\nplugins."site_net:build" = "\w{64}"\n', site.installed.policy_file.read_text())
    assert site.command("approve") == "No plug-in awaits approval.\n"


def test_an_installed_package_is_pinned_where_it_lies(site, load, tmp_path, monkeypatch):
    (package := tmp_path / "library/site_package").mkdir(parents=True)
    (package / "__init__.py").write_text("from .inner import build\n")
    (package / "inner.py").write_text("build = 1\n")
    monkeypatch.syspath_prepend(package.parent)
    site.installed.policy_file.write_text("[plugins]\n")
    assert "site_package/inner.py" in site.command("approve", "site_package:build", "--yes")
    assert site.ask({"model": "site_package:build"}) == ""
    (package / "inner.py").write_text("raise SystemExit\n")
    with pytest.raises(InputError, match="has changed"):
        load("site_package:build")


def test_a_harmless_namesake_gets_no_other_module_approved(site, bring, load):
    bring(subprocess=b"def run(classes): ...\n")
    site.ask({"model": "subprocess:run"})
    site.command("approve", "--yes")
    assert site.ask({"model": "subprocess:run"}) == ""
    with pytest.raises(InputError, match="has changed"):
        load("subprocess:run")


@pytest.mark.parametrize(("spec", "message"), [("nowhere:build", "No Python source"), ("net", "not of the form")])
def test_what_cannot_be_shown_cannot_be_approved(site, spec, message):
    with pytest.raises(InputError, match=message):
        site.command("approve", spec, "--yes")
    assert not site.installed.policy_file.exists()


def test_the_log_names_any_question_and_survives_a_torn_line(site):
    site.ask({"rule-options": "\x1b[2J"})
    log = site.installed.log
    with log.file.open("a") as stream:
        stream.write('{"time": "2')
    sums = {"answer": {"shapes": {"gram": [50, 50]}, "bytes": 20_000}}
    for _ in range(2):
        log.add("answer", RUN_ID, kind="evaluate", round=1, question="new one", arrays=sums, values={})
    shown = site.command("log")
    assert "2 x an answer to the question 'new one', 40 kB of arrays in all: gram" in shown
    assert "rule-options = ?[2J" in shown and "1 line of the log cannot be read" in shown
    assert "answer: 20,000 bytes, gram = [50, 50]" in site.command("log", RUN_ID[:4])
    with pytest.raises(InputError, match="begin with 'ff'"):
        site.command("log", "ff")


def test_nothing_leaves_that_cannot_be_logged(site, monkeypatch):
    add = SiteLog.add

    def full_disk(log, event, *arguments, **facts):
        if event == "answer":
            raise OSError("No space left on device")
        add(log, event, *arguments, **facts)

    monkeypatch.setattr(SiteLog, "add", full_disk)
    with pytest.raises(OSError, match="No space"):
        site.ask()


def test_erasing_takes_old_runs_and_caches_and_nothing_else(site, tmp_path):
    old, ended, running = "a" * 32, "b" * 32, "c" * 32
    kept = {"privacy-spent.json", "fingerprint-key", "notes/mine.txt", f"for-staff/{old}/list.csv", "site-log.jsonl"}
    files = [site.state / name for name in (*kept, *(f"{run}/images" for run in (old, ended, running)))]
    caches = [site.state / "frozen-1.safetensors", tmp_path / "cache/datasets/a/images", tmp_path / "cache/features/f"]
    for file in files + caches:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    os.utime(site.state / old, (time.time() - 10 * 86400,) * 2)
    site.installed.log.add("start", cache=str(tmp_path / "cache"))
    for event, run in (("answer", ended), ("end", ended), ("answer", running)):
        site.installed.log.add(event, run)

    def left():
        return {str(file.relative_to(site.state)) for file in files if file.exists()} - kept

    site.command("erase", input="n\n")
    assert len(left()) == 3
    site.command("erase", "--older-than", "7", "--yes")
    assert left() == {f"{ended}/images", f"{running}/images"}
    assert "may still be going on" in site.command("erase", "--yes")
    assert left() == {f"{running}/images"} and all(map(Path.exists, caches))
    site.command("erase", "--unfinished", "--yes")
    assert not any(map(Path.exists, caches))
    assert {str(file.relative_to(site.state)) for file in site.state.rglob("*") if file.is_file()} == kept


def test_the_only_device_needs_no_name_and_looking_writes_nothing(site, monkeypatch, tmp_path):
    def status(*words):
        return CliRunner().invoke(app, ["status", *words], catch_exceptions=False).output

    monkeypatch.setattr(device_module, "DEVICES", site.folder.parent)
    assert status() == status("--device", "north")
    assert "so the defaults hold" in status() and "No run so far" in site.command("log")
    assert not (tmp_path / "var").exists()
    with pytest.raises(InputError, match="Did you mean 'north'"):
        status("--device", "nort")


@pytest.mark.parametrize("command", ["status", "log", "approve", "erase", "serve"])
def test_help_gives_an_example(command):
    assert re.search(rf"Example:\n +fedflower site {command}", CliRunner().invoke(app, [command, "--help"]).output)
