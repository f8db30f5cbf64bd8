import pytest
from flwr.app import ConfigRecord, RecordDict
from flwr.cli.build import build_fab_from_disk

from fedflower.launch.staging import stage_app
from fedflower.protocol.nodes import NodeReport
from fedflower.site import keeper
from tests.support.installed_site import Site


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    return build_fab_from_disk(stage_app(tmp_path_factory.mktemp("bundle") / "app"))


@pytest.fixture
def site(tmp_path, bundle, monkeypatch):
    """Its trainer only notes the node config and the approvals that it was given."""
    site = Site(tmp_path, bundle)

    class Trainer:
        def __init__(self, run, node, node_config, supervisor, approved):
            self._given = node_config, approved

        def answer(self, kind, content):
            site.passed_on.append(self._given)
            return RecordDict({"config": ConfigRecord({"report": NodeReport(version="").model_dump_json()})})

    monkeypatch.setattr(keeper, "WarmTrainer", Trainer)
    return site
