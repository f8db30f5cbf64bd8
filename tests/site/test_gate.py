"""What a server may and may not ask of a device."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.cli.build import build_fab_from_disk

from fedflower.base.errors import InputError, RunError
from fedflower.client.answers import answer
from fedflower.config import KEYS
from fedflower.site import keeper
from tests.support import ROOT, in_process
from tests.support.images import write_images
from tests.support.installed_site import changed
from tests.support.real_flower import SMALL

ONE_ROUND = SMALL | {"num-clients": 1, "num-server-rounds": 1}


def test_the_bundle_of_flwr_run_in_a_checkout_is_the_installed_code(site, tmp_path):
    for name in ("fedflower", "strategies", "topologies"):
        shutil.copytree(ROOT / name, tmp_path / "checkout" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", ".gitignore", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "checkout")
    site.bundle = build_fab_from_disk(tmp_path / "checkout")
    assert site.ask() == ""
    site.bundle = changed(site.bundle, "strategies/fedavg.py", lambda text: text.replace(b"\n", b"\r\n"))
    assert site.ask() == ""


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("fedflower/strategies/fedavg.py", lambda text: text + b"#", "differs .* in fedflower/strategies/fedavg.py"),
        ("fedflower/extra.py", lambda _: b"", "differs .* in fedflower/extra.py"),
        ("fedflower/client/node.py", lambda _: None, "differs .* in fedflower/client/node.py"),
        ("pyproject.toml", lambda text: text.replace(b"fedflower.client_app", b"other"), "starts another app"),
        ("pyproject.toml", lambda _: b"tool = 1", "cannot read"),
        ("zeros.md", lambda _: bytes(70 * 2**20), "cannot read"),
    ],
)
def test_any_other_bundle_is_refused(site, name, change, reason):
    site.bundle = changed(site.bundle, name, change)
    assert re.search(reason, site.ask())


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        ({"primary_task_type": "flwr-agentapp"}, "no task of the kind flwr-agentapp"),
        ({"fab_id": "someone/fedflower"}, "not the app someone/fedflower"),
        ({"fab_version": "9.0.0"}, "installed, and the run 9.0.0"),
    ],
)
def test_another_task_app_or_version_is_refused_before_anything_is_fetched(site, run, reason):
    site.run, site.bundle = replace(site.run, **run), None
    assert reason in site.keeper().answer(1, "train", pytest.fail).reason


@pytest.mark.parametrize(
    ("settings", "reason", "policy"),
    [
        ({"dataset": "/srv/photos/a"}, "dataset = /srv/photos/a", {"folders": ["/srv/photos/"]}),
        ({"dataset": "cifar10"}, "dataset = cifar10", {"downloads": ["cifar10"]}),
        ({"label-column": "patient"}, "label-column = patient", {"columns": ["patient"]}),
        ({"label-column": "a,b"}, "label-column = a,b", {"columns": ["b", "a"]}),
        ({"group-column": "patient"}, "group-column = patient", {"columns": ["patient"]}),
        ({"partition": "/srv/p.json", "feature-skew": 0.5}, "partition = /srv/p.json", {"folders": ["/srv"]}),
    ],
)
def test_what_the_default_refuses_a_policy_can_allow(site, settings, reason, policy):
    assert f"do not allow {reason}." in site.ask(settings)
    site.set_policy(policy)
    assert site.ask(settings) == ""


@pytest.mark.parametrize("model", ["cnn", "dinov2-small", "resnet18.a1_in1k"])
def test_the_default_allows_built_in_models_and_data(site, model):
    assert site.ask({"model": model, "dataset": "digits", "group-column": "none"}) == ""


def test_no_spelling_leads_out_of_an_allowed_folder(site, tmp_path, monkeypatch):
    (photos := tmp_path / "photos").mkdir()
    (tmp_path / "cifar10").mkdir()
    (photos / "link").symlink_to(tmp_path / "cifar10")
    monkeypatch.chdir(tmp_path)
    site.set_policy({"folders": [str(photos)], "downloads": ["cifar10"]})
    for path in (f"{photos}/..", f"{photos}-old", f"{photos}/link", "cifar10", "~", ".", "someone/images"):
        assert "do not allow dataset" in site.ask({"dataset": path})
    assert "do not allow image-folder" in site.ask({"dataset": str(photos), "image-folder": "../cifar10"})

    site.set_policy({})
    site.node_config["dataset"] = str(photos)
    assert site.ask({"dataset": "/the/servers/own", "image-folder": "jpegs"}) == ""
    for folder in ("/home", "~", "../photos", "link"):
        assert "do not allow image-folder" in site.ask({"image-folder": folder})


@pytest.mark.parametrize(
    ("settings", "fields", "policy", "reason"),
    [
        ({"init-weights": "/etc/weights"}, {}, {}, "takes no init-weights"),
        ({"resume": "/etc"}, {}, {}, "takes no resume"),
        ({"model": "hf-hub:someone/model"}, {}, {}, "fetches no model"),
        ({"model": "/srv/script.py:build"}, {}, {}, "not approved"),
        ({"local-rule": "os:system"}, {}, {}, "os:system is not approved"),
        ({"compression": "os:system"}, {}, {}, "os:system is not approved"),
        ({"strategy": "os:system"}, {"plugins": ["os:system"]}, {}, "os:system is not approved"),
        ({}, {"run_id": ".."}, {}, "an id that fedflower never makes"),
        ({"dp-level": "image"}, {"count_epsilon": -5}, {}, "not a number from 0"),
        ({"dp-level": "image"}, {}, {"dp-epsilon": 3}, "exact number of images"),
        ({"dataset": "devices"}, {}, {"dp-epsilon": 3, "dp-scores": False}, "lets no score leave"),
        ({"validation-share": 0.1}, {}, {"dp-epsilon": 3, "dp-scores": False}, "lets no score leave"),
        ({"num-clients": 2}, {}, {"least-sites": 3}, "at least 3 sites, and the run has 2"),
        ({"batch-size": 4}, {}, {"least-images": 5}, "Raise batch-size"),
        ({"personalised-samples": 4}, {}, {"least-images": 5}, "Raise personalised-samples"),
        ({}, {}, {"least-site": 3}, "policy cannot be read"),
    ],
)
def test_a_run_is_refused_with_its_reason(site, settings, fields, policy, reason):
    site.set_policy(policy)
    assert reason in site.ask(settings, **fields)
    assert reason in site.command("log")


def test_each_key_that_takes_a_path_or_code_has_been_thought_of():
    """A new one needs a check in site/gate.py, and a row in docs/sites.md."""
    reaching = {name for name, key in KEYS.items() if not key.stays_on_server and key.path == "server"}
    assert reaching == {"dataset", "partition"}


def test_a_plugin_that_works_at_the_server_alone_needs_no_approval(site):
    assert site.ask({"strategy": "mine:Strategy", "server-optimizer": "mine:Step", "topology": "mine:graph"}) == ""
    assert site.passed_on[0][1]["pins"] == {}


def test_the_stricter_of_policy_and_node_config_holds(site):
    site.node_config |= {"dp-epsilon": 2, "dp-delta": 1e-4}
    site.set_policy({"dp-epsilon": 3, "dp-delta": 1e-6, "least-images": 5})
    assert site.ask({"dp-level": "image"}, count_epsilon=0.1) == ""
    assert site.passed_on[0][0].items() >= {"dp-epsilon": 2, "dp-delta": 1e-6, "least-images": 5}.items()


@pytest.fixture(scope="module")
def real_message(tmp_path_factory):
    """What the real server sends a device with its own data."""
    folder, sent = tmp_path_factory.mktemp("message"), []

    def note(message, answer):
        sent.append(message)
        return answer(message)

    device = {"dataset": write_images(folder / "photos", {"a": 5, "b": 5}, 8)}
    in_process.run(folder / "run", ONE_ROUND | {"dataset": "devices"}, devices=[device], intercept=note)
    return next(message.content for message in sent if message.metadata.message_type == "train"), device


@pytest.mark.parametrize(
    ("record", "values", "reason"),
    [
        ("task", {}, ""),
        ("task", {"rows": bytes(8)}, "takes no rows"),
        ("task", {"validation-rows": bytes(8)}, "takes no validation-rows"),
        ("task", {"state-folder": "/srv"}, "takes no state-folder"),
        ("task", {"state-round": "1/../../x"}, "never sends"),
        ("task", {"noise-multiplier": float("nan")}, "never sends"),
        ("task", {"noised-count": -1}, "never sends"),
        ("config", {"server-round": "../x"}, "never sends"),
        ("config", {"clients": [0, 1]}, "one client only"),
        ("config", {"job": "{}"}, "no such message"),
        ("store", {"path": "/srv/photo.jpg"}, "nor opens a file"),
        ("changes", {"path": "/srv/photo.jpg"}, "nor opens a file"),
        ("state", None, "neither hands out its state"),
    ],
)
def test_what_only_a_simulated_node_would_obey_is_refused(site, real_message, record, values, reason):
    content, device = RecordDict(dict(real_message[0])), real_message[1]
    site.node_config |= device
    content[record] = ArrayRecord() if values is None else ConfigRecord({**content.get(record, {}), **values})
    refusal = site.refusal("train", content)
    assert reason in refusal and bool(refusal) == bool(reason)


def test_a_job_cannot_name_a_file_or_ask_about_single_images(site, real_message):
    job = real_message[0]["config"]["job"]
    for change, reason in [
        ({"frozen_checksum": "../x"}, "never makes"),
        ({"plugin_hashes": {"/a.py:b": ""}}, "not appr"),
    ]:
        header = ConfigRecord({**real_message[0]["config"], "job": json.dumps(json.loads(job) | change)})
        assert reason in site.refusal("train", RecordDict({**real_message[0], "config": header}))
    assert "no such message" in site.refusal(
        "query", RecordDict({"config": ConfigRecord({"job": job, "classify": ""})})
    )


@pytest.fixture
def run_behind_the_gate(site, tmp_path, monkeypatch):
    """A whole run of one device, whose trainer works in this process."""

    class Trainer:
        def __init__(self, run, node, node_config, supervisor, approved):
            self.answer = lambda kind, content: answer(kind, content, node_config)

    monkeypatch.setattr(keeper, "WarmTrainer", Trainer)

    def run(settings, change=lambda message: None):
        gatekeeper = site.keeper()

        def intercept(message, _):
            change(message)
            return Message(
                gatekeeper.answer(1, message.metadata.message_type, lambda: message.content), reply_to=message
            )

        settings = ONE_ROUND | {"dataset": "devices", "image-size": 8} | settings
        return in_process.run(tmp_path / "run", settings, devices=[site.node_config], intercept=intercept)

    return run


def test_small_classes_are_in_no_update_and_no_score(site, run_behind_the_gate, tmp_path, capsys):
    write_images(tmp_path / "photos/train", {"a": 8, "b": 5, "c": 4}, 8)
    write_images(tmp_path / "photos/test", {"a": 4, "b": 6, "c": 7}, 9)
    site.node_config["dataset"] = str(tmp_path / "photos")
    site.set_policy({"least-images": 5})
    run_behind_the_gate({})
    _, update, scores = (entry["values"] for entry in site.installed.log.entries() if entry["event"] == "answer")
    assert (update["metrics"]["num-examples"], scores["metrics"]["num-examples"]) == (8 + 5, 6 + 7)
    assert "On north: Its policy leaves out any class with fewer than 5" in capsys.readouterr().out

    site.set_policy({"least-images": 9})
    with pytest.raises(InputError, match=r"north .* is refused\. Its policy demands 9 images"):
        run_behind_the_gate({"output-dir": str(tmp_path / "again")})


def test_a_budget_in_the_policy_is_kept_and_shown(site, run_behind_the_gate, tmp_path):
    site.node_config["dataset"] = write_images(tmp_path / "photos", {"a": 20, "b": 20}, 8)
    site.set_policy({"dp-epsilon": 5})
    with pytest.raises(InputError, match="only with dp-level = image"):
        run_behind_the_gate({"output-dir": str(tmp_path / "open")})
    run = run_behind_the_gate({"dp-level": "image", "dp-epsilon": 2, "classes": "a,b"})
    left = float(site.command("status").partition("Privacy budget")[2].split()[0])
    assert left == pytest.approx(5 - run.metrics[0]["epsilon"], abs=0.01)


def test_a_site_that_sends_no_scores_trains_for_a_server_with_test_images(site, run_behind_the_gate, tmp_path):
    site.node_config["dataset"] = write_images(tmp_path / "photos", {"0": 20, "1": 20}, 8)
    site.set_policy({"dp-epsilon": 9, "dp-scores": False})
    sent = []
    run = run_behind_the_gate({"dp-level": "image", "dataset": "digits"}, sent.append)
    assert run.metrics[0]["clients"] == [0]
    (training,) = (message.content for message in sent if message.metadata.message_type == "train")
    training["config"]["scores"] = ["global"]
    assert "lets no score leave" in site.keeper().answer(1, "evaluate", lambda: training).reason


@pytest.mark.parametrize("noise", [0.0, 1e-160])
def test_a_turn_with_next_to_no_noise_is_past_any_budget(site, run_behind_the_gate, tmp_path, noise):
    def without_noise(message):
        if "task" in message.content:
            message.content["task"]["noise-multiplier"] = noise

    site.node_config["dataset"] = write_images(tmp_path / "photos", {"a": 20, "b": 20}, 8)
    with pytest.raises(RunError, match="another turn would take it past"):
        run_behind_the_gate({"dp-level": "image", "classes": "a,b"}, without_noise)


def test_a_device_makes_the_privacy_checks_that_a_server_has_skipped(site, run_behind_the_gate, tmp_path):
    def with_a_leaking_loss(message):
        if job := message.content["config"].get("job"):
            message.content["config"]["job"] = job.replace('"settings":{', '"settings":{"loss":"balanced",')

    site.node_config["dataset"] = write_images(tmp_path / "photos", {"a": 20, "b": 20}, 8)
    with pytest.raises(RunError, match="counts a client's labels without noise"):
        run_behind_the_gate({"dp-level": "image", "classes": "a,b"}, with_a_leaking_loss)
