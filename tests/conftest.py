import os

import pytest
from hypothesis import settings

from tests.support import ROOT

PLUGIN_FOLDERS = [ROOT / "examples", ROOT / "tests" / "fixtures" / "code"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Two live fleets with deadlines would starve each other, so one worker takes these files in turn.
WITH_DEADLINES = ("fleet/test_dozen", "e2e/test_devices", "blind/test_fleet")
LONGEST = (
    *WITH_DEADLINES, "studies/test_site_answers", "e2e/test_contract", "e2e/test_commands", "studies/test_recommend",
    "studies/test_studies", "site/test_live", "fleet/test_proxy",
)  # fmt: skip


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """For `--dist loadgroup`: a file stays with one worker, and the longest start first, so that all end together."""
    if not hasattr(config, "workerinput"):
        return
    files = {item: f"{item.path.parent.name}/{item.path.stem}" for item in items}
    for item, file in files.items():
        item.add_marker(pytest.mark.xdist_group("deadlines" if file in WITH_DEADLINES else file))
    items.sort(key=lambda item: LONGEST.index(files[item]) if files[item] in LONGEST else len(LONGEST))


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No telemetry, none of the user's caches, and this checkout's plugins for every process that a test starts."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "FEDFLOWER_CACHE": tmp_path_factory.mktemp("cache"),
            "XDG_STATE_HOME": tmp_path_factory.mktemp("state"),
            "FLWR_TELEMETRY_ENABLED": 0,
            "FLWR_DISABLE_UPDATE_CHECK": 1,
            "RAY_USAGE_STATS_ENABLED": 0,
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *PLUGIN_FOLDERS])),
        }.items():
            patch.setenv(name, str(value))
        patch.delenv("RAY_ADDRESS", raising=False)
        for folder in PLUGIN_FOLDERS:
            patch.syspath_prepend(folder)
        yield


@pytest.fixture(scope="session")
def flower(private_environment, tmp_path_factory):
    from tests.support.shared_flower import SharedFlower

    with SharedFlower(tmp_path_factory.mktemp("flower")) as shared:
        yield shared


@pytest.fixture
def message_identity(monkeypatch):
    """A Message needs this outside a real run. It is internal to Flower, so only this fixture touches it."""
    from flwr.supercore.task_identity import TaskIdentity

    for name in ("task_id", "run_id", "node_id"):
        monkeypatch.setattr(TaskIdentity, f"_{name}", 1)
