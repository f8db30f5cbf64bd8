"""The rules of docs/architecture.md that a program can check."""

import ast
import subprocess
import sys
from pathlib import Path

from fedflower.launch.staging import stage_app
from fedflower.strategies import STRATEGIES
from tests.support import ROOT
from tests.support.real_flower import environment


def test_the_import_contracts_hold(tmp_path):
    # Staged, so that strategies and topologies stand inside the package, as they do in a wheel.
    command = [Path(sys.executable).with_name("lint-imports"), "--config", ROOT / "pyproject.toml", "--no-cache"]
    done = subprocess.run(
        command, cwd=stage_app(tmp_path), env=environment(PYTHONPATH=tmp_path), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "5 kept, 0 broken" in done.stdout


def trees(*folders):
    return {file: ast.parse(file.read_text()) for folder in folders for file in (ROOT / folder).rglob("*.py")}


def test_no_code_compares_a_strategy_with_a_name():
    for file, tree in trees("fedflower", "strategies").items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Compare | ast.Match) and "strategy" in ast.unparse(node):
                texts = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
                assert not texts & STRATEGIES.keys(), f"{file}:{node.lineno}"


def test_no_test_imports_another():
    for file, tree in trees("tests").items():
        modules = [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        assert not [module for module in modules if ".test_" in f".{module}"], file


def test_the_architecture_page_names_every_folder():
    page = (ROOT / "docs" / "architecture.md").read_text()
    for entry in (ROOT / "fedflower").glob("[!_.]*"):
        assert f"`{entry.name}{'/' * entry.is_dir()}`" in page or entry.suffix in (".pyi", ".typed")
