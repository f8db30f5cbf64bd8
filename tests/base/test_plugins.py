"""The hash of users' code follows all of it."""

import subprocess
import sys

import pytest

from fedflower.base.plugins import source_hash

FILES = {
    "project/hashed_method.py": "import numpy, json, hashed_maths, hashed_package.inner\nclass Mine: pass\n",
    "project/hashed_package/__init__.py": "",
    "project/hashed_package/inner.py": "from . import sibling\n",
    "project/hashed_package/sibling.py": "",
    "elsewhere/hashed_maths.py": "",
    "project/unused.py": "",
}
SCRIPT = """
from dataclasses import dataclass
from fedflower.api.own_code import spec_of

@dataclass
class Settings:
    beta: float = 0.9

settings = Settings()

class Mine:
    def beta(self):
        return settings.beta

if __name__ == "__main__":
    print(spec_of("strategy", Mine))
    settings.beta = 0.1
    spec_of("strategy", Mine)
"""


@pytest.mark.parametrize("edited", FILES)
def test_an_edit_to_any_imported_file_changes_the_hash(tmp_path, monkeypatch, edited):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for folder in ("project", "elsewhere"):
        monkeypatch.syspath_prepend(tmp_path / folder)
    before = source_hash("hashed_method:Mine")
    (tmp_path / edited).write_text(FILES[edited] + "RATE = 2\n")
    assert (source_hash("hashed_method:Mine") == before) == (edited == "project/unused.py")


def test_a_class_that_reads_what_its_script_has_changed_is_refused(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.stdout.strip().endswith("script.py:Mine")
    assert "Mine depends on `settings`, which script.py sets or changes as it runs" in done.stderr
