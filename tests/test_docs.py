"""The manual is the promise: its Python runs, at a small size, and the names that it shows exist."""

import inspect
import pkgutil
import re
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import Message, MetricRecord, RecordDict

from fedflower.config import Config
from fedflower.launch import runner
from fedflower.models.network import Network
from fedflower.strategies import starting_model, to_record
from fedflower.studies.stored import StoredStudy
from fedflower.training.trainer import Trainer
from tests.support import ROOT, in_process
from tests.support.plugins import perceptron
from tests.support.real_flower import SMALL

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PACKAGES = ["", ".analysis", ".report", ".rules", ".strategies", ".theory", ".topologies"]
NOT_OURS = {"fedflower.conf", "super"}


def snippets_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_in_process(settings, nodes=None, quiet=False):
    if isinstance(settings, Config):
        settings = settings.replace(num_clients=4, samples_per_client=10, local_epochs=1).to_dict()
    folder = settings.get("resume") or settings.get("output-dir") or str(Path("runs", "first").resolve())
    in_process.serve({**settings, "output-dir": folder, "report": False}, in_process.InProcessGrid())
    return SimpleNamespace(folder=Path(folder))


def stock_client(message, _):
    content = {"arrays": to_record(starting_model(message.content)), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)


def run_snippets(page):
    """In the current directory, with all that the text around them takes as given."""
    given = {"model": perceptron(10), "other_model": perceptron(10), "images": torch.rand(100, 3, 8, 8)}
    given |= {"grid": in_process.InProcessGrid(100, intercept=stock_client), "arrays": to_record({"w": np.ones(2)})}
    for snippet in snippets_of(page):
        if "runs/private" in snippet:
            in_process.run(Path("runs/private").resolve(), SMALL | {"dp-level": "image", "num-server-rounds": 1})
        exec(compile(re.sub(r"num_rounds=\d+", "num_rounds=2", snippet), page.name, "exec"), given)


@cache
def public_names():
    """What the packages export, with the members of those classes and of those that users are handed."""
    packages = [import_module(f"fedflower{name}") for name in PACKAGES]
    exported = {name: getattr(package, name) for package in packages for name in package.__all__}
    names = set(exported)
    for kind in filter(inspect.isclass, [*exported.values(), Network, Trainer, StoredStudy]):
        names |= set(dir(kind))
        for base in (base for base in inspect.getmro(kind) if base.__module__.startswith("fedflower")):
            names |= {*inspect.get_annotations(base), *re.findall(r"self\.(\w+)", inspect.getsource(base))}
    return names


def missing_names(page):
    """Of the dotted paths, the calls and the attributes of `self` that the page shows."""
    missing, known = [], public_names()
    for code in re.findall(r"`([^`\n]+)`", page.read_text()):
        if not (shown := re.match(r"(fedflower|self)(\.\w+)+|[\w.]{3,}(?=\()", code)) or shown[0] in NOT_OURS:
            continue
        if shown[0].startswith("fedflower."):
            try:
                pkgutil.resolve_name(shown[0])
            except (AttributeError, ImportError):
                missing.append(code)
        elif shown[0].rpartition(".")[2] not in known:
            missing.append(code)
    return missing


@pytest.fixture
def scratch(tmp_path, monkeypatch, message_identity):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "run_one", run_in_process)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(snippets_of, PAGES)), ids=lambda page: page.name)
def test_the_snippets_run(page, scratch):
    run_snippets(page)


def test_the_names_exist():
    user_pages = [page for page in PAGES if page.name != "architecture.md"]
    assert {page.name: names for page in user_pages if (names := missing_names(page))} == {}


def test_a_name_that_is_gone_is_noticed(tmp_path):
    gone = ["fedflower.strategies.Gone", "gone(model)", "self.trainer.gone"]
    (page := tmp_path / "page.md").write_text(" ".join(f"`{code}`" for code in [*gone, "fedflower.run(seed=1)"]))
    assert missing_names(page) == gone
