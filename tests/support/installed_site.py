"""A device as `fleet init` installs it, whose messages a test hands to its keeper."""

import io
import zipfile
from dataclasses import replace
from pathlib import PurePosixPath

import tomli_w
from flwr.app import ConfigRecord, Error, RecordDict
from flwr.supercore.run import Run
from typer.testing import CliRunner

import fedflower
from fedflower.cli.site import app
from fedflower.fleet import FleetSpec, make_devices, write_fleet
from fedflower.protocol.nodes import NodeQuery, NodeReport
from fedflower.site import keeper
from fedflower.site.device import InstalledDevice

RUN_ID = "5e" * 16
FLOWER_RUN = replace(
    Run.create_empty(1),
    fab_id="fedflower/fedflower",
    fab_version=fedflower.__version__,
    primary_task_type="flwr-serverapp",
)


class Site:
    def __init__(self, folder, bundle):
        self.bundle, self.run, self.passed_on = bundle, FLOWER_RUN, []
        places = {"install_dir": PurePosixPath(folder / "etc"), "state_dir": PurePosixPath(folder / "var")}
        write_fleet(FleetSpec("fl.example.org", make_devices(None, ["north"]), **places), folder / "etc")
        self.folder = folder / "etc/devices/north"
        self.installed = InstalledDevice.find(str(self.folder))
        self.node_config, self.state = dict(self.installed.unit_config), self.installed.state

    def set_policy(self, policy):
        self.installed.policy_file.write_text(tomli_w.dumps(policy))

    def command(self, *words, **options):
        arguments = [*words, "--device", str(self.folder)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False, **options).output

    def keeper(self):
        return keeper.Keeper(self.node_config, self.installed.policy_file, lambda _: self.run, lambda _: self.bundle)

    def refusal(self, kind, content):
        """Empty where the message has reached the trainer."""
        before, reply = len(self.passed_on), self.keeper().answer(1, kind, lambda: content)
        if isinstance(reply, Error):
            reason = reply.reason
        else:
            reason = NodeReport.model_validate_json(reply["config"]["report"]).problem
        assert len(self.passed_on) - before == (not reason)
        return reason

    def ask(self, settings=None, **fields):
        fields = {"image_size": 8, "server_has_test": True, "shared_file": "", "run_id": RUN_ID, **fields}
        query = NodeQuery(settings=settings or {}, **fields).model_dump_json()
        return self.refusal("query", RecordDict({"config": ConfigRecord({"query": query})}))


def changed(bundle, name, change):
    """`change` gets the file's bytes, and returns others, or None to drop it."""
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        files = {each: archive.read(each) for each in archive.namelist()}
    files[name] = change(files.get(name, b""))
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for each, content in files.items():
            if content is not None:
                archive.writestr(each, content)
    return stream.getvalue()
