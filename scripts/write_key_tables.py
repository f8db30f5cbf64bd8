"""Rewrite the two tables that list every config key: Flower's in pyproject.toml, and the manual's."""

from pathlib import Path

import tomli_w

from fedflower.config import Config
from fedflower.config.reference import markdown_table

ROOT = Path(__file__).parent.parent


def replace_from(file: Path, first_line: str, ending: str) -> None:
    file.write_text(file.read_text("utf-8").partition(first_line)[0] + ending, "utf-8")


if __name__ == "__main__":
    flower_table = "[tool.flwr.app.config]\n"
    replace_from(ROOT / "pyproject.toml", flower_table, flower_table + tomli_w.dumps(Config().to_dict()))
    replace_from(ROOT / "docs" / "configuration.md", "| Key | Default |", markdown_table())
