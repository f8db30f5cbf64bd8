"""Whole runs that are hidden from their server, against open ones."""

import shutil

import numpy as np
import pytest
from flwr.common.serde import recorddict_to_proto
from safetensors.numpy import load_file

from fedflower.base.errors import InputError, RunError
from fedflower.blind import sealing, summing
from fedflower.blind.summing import Advert, Survivors
from fedflower.client.visit import Visit
from fedflower.fleet.changes import find_authority, update_roster
from fedflower.fleet.stored import StoredFleet
from fedflower.protocol import blind
from fedflower.runs.reader import load_run
from fedflower.strategies import from_record, to_record
from tests.support import in_process
from tests.support.keyed_devices import ON_DEVICES, keyed_devices, step_of
from tests.support.real_flower import finished
from tests.support.recommending import FROZEN, answer

SITES = {f"site-{number}": {0: 8 + 3 * number, 1: 10, 2 + number % 2: 12} for number in range(6)}
SIX = ON_DEVICES | {"num-clients": 6}
METHODS = {
    "fedavg": {"weighting": "examples", "server-optimizer": "momentum", "model": "tests.support.plugins:wide_features"},
    "scaffold": {"strategy": "scaffold", "clients-per-round": 5},
    "ridge": FROZEN | {"loss": "balanced"},
    "gossip": {"strategy": "gossip", "topology": "ring", "eval-every": 2, "personalised": "on"},
}
PHASES = [blind.ADVERTISE, blind.SHARE_KEYS, blind.TRAIN, blind.CONFIRM, blind.REVEAL]


class Killed(BaseException):
    pass


@pytest.fixture
def devices(tmp_path, monkeypatch):
    return keyed_devices(tmp_path, monkeypatch, SITES)


def failing(is_lost):
    def intercept(message, reply_to):
        if (step := step_of(message)) and is_lost(*step):
            raise ConnectionError("lost")
        return reply_to(message)

    return intercept


def assert_agree(hidden, plain, tolerance=2e-5):
    assert (hidden.info["blind"], plain.info["blind"]) == (True, False)
    assert [line["clients"] for line in hidden.metrics] == [line["clients"] for line in plain.metrics]
    ours, theirs = (load_file(run.path / "model.safetensors") for run in (hidden, plain))
    for name in (name for name in theirs if theirs[name].dtype.kind == "f"):
        np.testing.assert_allclose(ours[name], theirs[name], atol=tolerance * max(1, np.abs(theirs[name]).max()))
    for name in ("test_loss", "personalised_accuracy"):
        assert hidden.curve(name) == pytest.approx(plain.curve(name), abs=1e-3)


@pytest.mark.parametrize("method", ["fedavg", "scaffold", "gossip"])
def test_they_agree_with_a_dropout_in_each_phase(devices, tmp_path, method):
    settings = SIX | METHODS[method] | {"num-server-rounds": 5, "eval-every": 1}
    victims = dict(enumerate(np.random.default_rng(0).permutation(6)[:5].tolist(), start=1))

    def drops(number, client, question):
        return client == victims[number] and question in PHASES[number - 1 :]

    def misses(number, client, question):  # whoever has sent its masked update counts
        return client == victims[number] and number <= 3

    hidden = in_process.run(tmp_path / "hidden", settings, devices=devices, intercept=failing(drops))
    plain = in_process.run(
        tmp_path / "plain", settings | {"blind-server": "off"}, devices=devices, intercept=failing(misses)
    )
    assert_agree(hidden, plain)


@pytest.mark.parametrize("phase", [blind.ADVERTISE, blind.SHARE_KEYS, "ridge:counts", blind.CONFIRM, blind.REVEAL])
def test_a_ridge_head_agrees_with_a_dropout_in_each_phase(devices, tmp_path, phase):
    settings, is_late = SIX | METHODS["ridge"], phase in (blind.CONFIRM, blind.REVEAL)
    drops = failing(lambda number, client, question: client == 2 and question == phase)
    misses = failing(lambda number, client, question: client == 2 and not is_late)
    hidden = in_process.run(tmp_path / "hidden", settings, devices=devices, intercept=drops)
    assert_agree(
        hidden,
        in_process.run(tmp_path / "plain", settings | {"blind-server": "off"}, devices=devices, intercept=misses),
    )


@pytest.mark.parametrize("method", ["scaffold", "ridge", "gossip"])
def test_a_run_that_is_killed_in_each_phase_resumes_and_masks_nothing_twice(devices, tmp_path, method):
    settings, sent = SIX | METHODS[method], {}
    masked = "ridge:sums" if method == "ridge" else blind.TRAIN
    to_kill = [masked if phase == blind.TRAIN else phase for phase in PHASES]

    def intercept(message, reply_to):
        reply, step = reply_to(message), step_of(message)
        if step and "answer" in reply.content:
            topic = from_record(message.content[blind.BLIND]).get(blind.TOPIC, np.zeros(0)).tobytes()
            arrays = {name: array.tobytes() for name, array in from_record(reply.content["answer"]).items()}
            assert sent.setdefault((step, topic), arrays) == arrays
        if step and to_kill and step[0] == 2 - (method == "ridge") and step[1] >= 3 and step[2] == to_kill[0]:
            to_kill.pop(0)
            raise Killed
        return reply

    with pytest.raises(Killed):
        in_process.run(tmp_path / "hidden", settings, devices=devices, intercept=intercept)
    while to_kill:
        with pytest.raises(Killed):
            in_process.resume(tmp_path / "hidden", devices=devices, intercept=intercept)
    hidden = in_process.resume(tmp_path / "hidden", devices=devices, intercept=intercept)
    assert not any(line["failures"] for line in hidden.metrics)
    assert_agree(hidden, in_process.run(tmp_path / "plain", settings | {"blind-server": "off"}, devices=devices))


def test_below_the_threshold_nothing_is_revealed_and_the_run_can_go_on(devices, tmp_path):
    asked, folder = set(), tmp_path / "run"

    def drops(number, client, question):
        asked.add((number, question))
        return number == 2 and client < 2 and question == blind.TRAIN

    with pytest.raises(
        RunError, match=r"6 sites began needs 5 of them, and has 4, so nothing was revealed.*site-0, site-1"
    ):
        in_process.run(folder, SIX, devices=devices, intercept=failing(drops))
    shutil.copytree(folder, older := tmp_path / "older")
    run = in_process.resume(folder, settings={"quorum": 0}, devices=devices, intercept=failing(drops))
    assert not asked & {(2, blind.CONFIRM), (2, blind.REVEAL)}
    assert [len(line["clients"]) for line in run.metrics] == [6, 0, 6]
    with pytest.raises(RunError, match="round 3 has begun"):
        in_process.resume(older, devices=devices)


def test_a_device_gives_no_second_secret_and_takes_no_model_that_its_peers_lack(devices, tmp_path):
    refusals = []

    def intercept(message, reply_to):
        step = step_of(message)
        if step == (1, 0, blind.REVEAL):
            reply, given = reply_to(message), from_record(message.content[blind.BLIND])
            fewer = Survivors.from_array(given[blind.CONTENT]).model_copy(update={"clients": (0, 1, 2, 3, 4)})
            for question in (blind.CONFIRM, blind.REVEAL):
                message.content[blind.BLIND] = to_record(given | {blind.CONTENT: fewer.to_array()})
                message.content["config"]["question"] = question
                refusals.append(reply_to(message).content["failure"]["reason"])
            return reply
        if step == (2, 1, blind.TRAIN):
            message.content["arrays"] = to_record({k: 0 * a for k, a in from_record(message.content["arrays"]).items()})
        return reply_to(message)

    run = in_process.run(tmp_path / "run", SIX, devices=devices, intercept=intercept)
    assert refusals == ["it has taken this step of the round before, for another request"] * 2
    assert run.metrics[1]["failures"] == {"1": "it was given another question or model than its peers"}


@pytest.mark.parametrize("privacy", [{}, {"dp-level": "image", "classes": "digit-0,digit-1,digit-2,digit-3"}])
def test_the_server_can_neither_weigh_a_site_up_nor_have_it_seal_for_another(devices, tmp_path, privacy):
    weights = []

    def intercept(message, reply_to):
        if step_of(message) == (1, 0, blind.ADVERTISE):
            message.content["task"]["noised-count"] = 10**12
            weights.append(
                Advert.from_array(from_record((reply := reply_to(message)).content["answer"])["answer"]).weight
            )
            return reply
        if step_of(message) == (1, 1, blind.TRAIN):
            config = message.content["config"]
            config["job"] = config["job"].replace('"uses_graph":false', '"uses_graph":true')
        return reply_to(message)

    settings = SIX | privacy | {"weighting": "examples", "num-server-rounds": 1}
    run = in_process.run(tmp_path / "run", settings, devices=devices, intercept=intercept)
    assert 0 < weights[0] < 200 and run.metrics[0]["clients"] == [0, 2, 3, 4, 5]


def test_gossip_scores_no_round_without_its_mean_and_outlasts_a_removed_device(devices, tmp_path):
    settings, folder = SIX | METHODS["gossip"] | {"quorum": 0, "eval-every": 1}, tmp_path / "run"
    away = failing(lambda number, client, question: number > 1 and client > 3 and question == blind.TRAIN)
    with pytest.raises(RunError, match=r"Round 3: .*\nThe run cannot do without this sum"):
        in_process.run(folder, settings, devices=devices, intercept=away)
    assert list(load_run(folder).curve("test_loss")) == [1]
    in_process.resume(folder, devices=devices)
    fleet = StoredFleet(tmp_path / "fleet")
    (fleet.folder / "operator" / "keys" / "site-5.pub").unlink()
    update_roster(fleet, find_authority(fleet, None))
    run = in_process.resume(folder, 5, {"join-timeout": 0.1}, devices=devices[:5])
    assert [line["clients"] for line in run.metrics[3:]] == [[0, 1, 2, 3, 4]] * 2


def test_a_ridge_head_cannot_pass_over_its_sum(devices, tmp_path):
    away = failing(lambda number, client, question: client > 3 and question == blind.SHARE_KEYS)
    with pytest.raises(RunError, match="cannot do without this sum"):
        in_process.run(tmp_path / "run", SIX | FROZEN | {"quorum": 0}, devices=devices, intercept=away)


def test_a_value_out_of_range_is_refused(devices, tmp_path):
    settings = SIX | {"faulty-clients": "1", "fault": "sign-flip", "fault-scale": 1e6, "num-server-rounds": 1}
    line = in_process.run(tmp_path / "run", settings, devices=devices).metrics[0]
    assert line["failed_clients"] == [1] and "outside the range" in line["failures"]["1"] and line["test_loss"] < 2


@pytest.mark.parametrize("method", ["fedavg", "ridge", "gossip"])
@pytest.mark.parametrize("is_protected", [True, False])
def test_no_update_is_in_what_the_server_receives_or_stores(devices, tmp_path, monkeypatch, method, is_protected):
    """Without masks and seals, the same search must find the updates."""
    secrets, received = [], []
    masked, finish = summing.Party.masked, Visit.finish

    def note_words(party, words, shares):
        secrets.append(max(words.values(), key=np.size).tobytes())
        return masked(party, words, shares)

    def note_model(visit, trained, reply):
        if method == "gossip":
            secrets.append(trained.model["weights"].tobytes())
        return finish(visit, trained, reply)

    def record(message, reply_to):
        received.append(recorddict_to_proto((reply := reply_to(message)).content).SerializeToString())
        return reply

    monkeypatch.setattr(summing.Party, "masked", note_words)
    monkeypatch.setattr(Visit, "finish", note_model)
    if not is_protected:
        monkeypatch.setattr(summing, "apply_masks", lambda words, seeds: None)
        monkeypatch.setattr(sealing, "AESGCM", NoCipher)
    run = in_process.run(
        tmp_path / "run", SIX | METHODS[method] | {"loss": "cross-entropy"}, devices=devices, intercept=record
    )
    seen = b"".join(received + [file.read_bytes() for file in run.path.rglob("*") if file.is_file()])
    # A stretch with many values in it, since the weights that no image reaches are the same everywhere.
    stretches = [max((s[at : at + 64] for at in range(0, len(s), 256)), key=lambda x: len(set(x))) for s in secrets]
    assert len(secrets) >= 12 and {stretch in seen for stretch in stretches} == {not is_protected}


class NoCipher:
    def __init__(self, key):
        self.encrypt = self.decrypt = lambda nonce, text, bound: text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"aggregator": "median"}, "compares the clients' models"),
        ({"compression": "int8"}, "decodes each client's update"),
        ({"strategy": "cyclic"}, "needs each client's model"),
        ({"clients-per-round": 2}, "a round has 2"),
    ],
)
def test_auto_says_why_a_run_is_open_and_on_refuses_it(devices, tmp_path, capsys, changes, cause):
    with pytest.raises(InputError, match=f"blind-server = on cannot hide this run: .*{cause}"):
        in_process.run(tmp_path / "on", SIX | changes | {"blind-server": "on"}, devices=devices)
    run = in_process.run(tmp_path / "auto", SIX | changes | {"num-server-rounds": 1}, devices=devices)
    assert not run.info["blind"] and cause in capsys.readouterr().out


def test_recommend_gives_the_same_answer_without_any_sites_own_sums(devices, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedflower.server.survey.describing.MOST_FILLER_BYTES", 2**18)
    told = set()

    def record(message, reply_to):
        told.update((reply := reply_to(message)).content.get("answer", ()))
        return reply

    hidden = answer(tmp_path / "hidden", FROZEN, {"devices": devices[:3], "intercept": record})
    assert "masked/gram" in told and not told & {"gram", "targets", "losses", "counts"}
    assert (
        hidden.site_scores
        == answer(tmp_path / "plain", FROZEN | {"blind-server": "off"}, {"devices": devices[:3]}).site_scores
    )


def test_a_simulation_counts_the_bytes_and_the_time_of_the_further_phases(flower, tmp_path):
    (links := tmp_path / "links.csv").write_text("client,upload-mbps,download-mbps,latency-ms\ndefault,1e6,1e6,100\n")
    settings = {
        "num-clients": 4,
        "samples-per-client": 30,
        "num-server-rounds": 2,
        "links": str(links),
        "eval-every": 0,
    }
    methods = {"fedavg": {"report": True}, "gossip": {"strategy": "gossip", "topology": "ring", "report": False}}
    asked = {
        f"{name}-{mode}": settings | own | {"blind-server": mode}
        for name, own in methods.items()
        for mode in ("on", "auto")
    }
    runs = {name: finished(outcome) for name, outcome in flower.run_all(tmp_path, asked).items()}
    for name in methods:
        hidden, plain = runs[f"{name}-on"], runs[f"{name}-auto"]
        assert_agree(hidden, plain)
        # Each exchange takes the latency twice, and gossip's first round has no sum.
        assert hidden.curve("simulated_seconds") == pytest.approx({1: 0.2 if name == "gossip" else 1, 2: 1}, abs=0.01)
        factors = [
            ours / theirs
            for ours, theirs in zip(*(run.curve("bytes_uploaded").values() for run in (hidden, plain)), strict=True)
        ]
        assert 1 < factors[0] < 1.1 and 1 < factors[1] - (name == "gossip") < 1.1
    assert "only the sums" in (runs["fedavg-on"].path / "report.html").read_text()
