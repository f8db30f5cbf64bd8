"""What `recommend` says of each site under a ridge head, in a simulation and on devices."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch
from flwr.common.serde import recorddict_to_proto
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import normalize

from fedflower.base.errors import InputError
from fedflower.config.files import parse_settings, read_values
from fedflower.experiment.inputs import Inputs
from fedflower.models.stored import load_model, preprocessor
from fedflower.protocol.survey import SiteComparison
from fedflower.ridge.solving import PENALTIES
from fedflower.runs.reader import load_run
from fedflower.strategies import from_record
from fedflower.studies.recommend import site_table
from fedflower.studies.recommend.intervals import gain_interval, score_interval
from tests.support import in_process
from tests.support.live_fleet import LiveFleet
from tests.support.real_flower import as_options, fedflower
from tests.support.recommending import FROZEN, answer, device_configs, write_sites

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes")

MIXED = {"north": {3: 60, 5: 20, 8: 20, 9: 20}, "south": dict.fromkeys((3, 5, 8, 9), 25), "west": {5: 20, 8: 40}}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"), MIXED)


@pytest.fixture(scope="module")
def simulated(sites, tmp_path_factory):
    return answer(tmp_path_factory.mktemp("plan"), FROZEN | {"dataset": sites})


def features(run, images):
    inputs = preprocessor(run).test(torch.tensor(np.array(images)).permute(0, 3, 1, 2))
    with torch.no_grad():
        return normalize(load_model(run)[:-1](inputs).double().numpy())


def balanced(labels):
    return len(labels) / len(set(labels)) / np.bincount(labels)[labels]


def test_the_table_agrees_with_heads_that_scikit_learn_fits(simulated):
    run = load_run(simulated.trained_model)
    data, rows = Inputs.load(run.config).dataset, list(map(np.array, run.partition))
    train, labels, everyone = features(run, data.train.images), data.train.labels, np.concatenate(rows)
    weights = np.ones(len(labels))
    weights[everyone] = balanced(labels[everyone]) if run.config.loss == "balanced" else 1

    def score(client, trained, penalty, weights):
        head = Ridge(penalty, fit_intercept=False).fit(train[trained], np.eye(4)[labels[trained]], weights)
        own = data.test_owners == client
        predicted = head.predict(features(run, data.test.images[own])).argmax(1)
        return balanced_accuracy_score(data.test.labels[own], predicted)

    for client, (name, found) in enumerate(simulated.site_scores.items()):
        penalty, others, own = run.metrics[0]["ridge_lambda"], np.setdiff1d(everyone, rows[client]), rows[client]
        assert (name, found["test_images"]) == (list(MIXED)[client], (data.test_owners == client).sum())
        assert found["federated"] == pytest.approx(score(client, everyone, penalty, weights[everyone]))
        assert found["unseen"] == pytest.approx(score(client, others, penalty, weights[others]))
        own_weights = balanced(labels[own]) if name != "south" or run.config.loss == "balanced" else None
        assert found["alone"] in [pytest.approx(score(client, own, each, own_weights)) for each in PENALTIES[6:13]]
    assert simulated.best.score == pytest.approx(run.metrics[0]["balanced_accuracy"])
    assert simulated.baselines["pooled"].score == simulated.best.score


EVERY_DIGIT = range(10)


@pytest.mark.parametrize(
    ("layout", "given", "pays", "words"),
    [
        ({site: {0: 88, 1: 88} for site in "ab"}, {"test-share": 0.7}, "no", "Let each site train"),
        (
            {"a": {0: 88, 1: 88}, "b": {4: 88, 6: 88}},
            {"test-share": 0.7, "partition": "natural"},
            "unclear",
            "If it will meet them",
        ),
        ({site: dict.fromkeys(EVERY_DIGIT, 2) for site in "abcdefghijkl"}, {}, "yes", "On its own test images"),
        (
            {f"train/{site}": dict.fromkeys(range(at, at + 4), 12) for site, at in zip("abc", (0, 3, 6), strict=True)}
            | {f"test/{site}": dict.fromkeys(EVERY_DIGIT, 4) for site in "abc"},
            {},
            "yes",
            "Every site clearly gains",
        ),
        ({"": dict.fromkeys(EVERY_DIGIT, 25)}, {"partition": "labels", "num-clients": 5}, "yes", "cover all classes"),
    ],
    ids=["plenty", "own classes", "a handful", "lacking classes", "dealt"],
)
def test_the_word_follows_from_the_table(tmp_path, layout, given, pays, words):
    found = answer(tmp_path / "plan", FROZEN | {"dataset": write_sites(tmp_path / "sites", layout), **given})
    assert (found.pays, found.answer[0].lower().startswith(pays)) == (pays, True)
    assert words in " ".join(found.answer)
    gains = [row["federated"] - row["alone"] for row in found.site_scores.values() if row["test_images"]]
    assert (np.mean(gains) > 0.05) == (pays == "yes") and np.mean(gains) == pytest.approx(found.mean_of_sites.gain)
    if pays == "no":
        _, _, best, *options = shlex.split(found.commands[0][1].replace("FOLDER", str(tmp_path / "sites" / "a")))
        alone = in_process.run(
            tmp_path / "alone", read_values(best) | parse_settings(options[1::2]) | {"report": False}
        )
        assert alone.config.num_clients == 1 and alone.accuracy()["final"] > 0.95


def test_sites_that_share_no_class_are_not_taken_for_classes(tmp_path):
    sites = write_sites(tmp_path / "sites", {"a": {0: 9, 1: 9}, "b": {4: 9, 6: 9}})
    with pytest.raises(InputError, match="may be sites that share no class"):
        answer(tmp_path / "plan", FROZEN | {"dataset": sites})


def compared(name, alone, federated, images=200):
    return SiteComparison(
        name=name, test_images=images, effective_images=images, alone=alone, federated=federated,
        disagreement=abs(federated - alone),
    )  # fmt: skip


def test_one_sites_large_gain_makes_no_yes_where_the_others_lose():
    sites = [[compared("a", 0.4, 0.9), *(compared(name, 0.95, 0.94) for name in "bcd")]]
    mean = site_table.mean_row(sites)
    assert mean.gain_interval[0] > 0 and site_table.pays(site_table.site_rows(sites), mean) == "unclear"


@pytest.mark.parametrize("per_class", [[5, 5, 5], [40, 12, 3], [100] * 7])
@pytest.mark.parametrize(("wins", "losses"), [(0.02, 0.02), (0.2, 0.05), (0.01, 0.1)])
def test_the_intervals_cover_the_truth(per_class, wins, losses):
    rng, weights = np.random.default_rng(0), np.repeat(1 / np.array(per_class) / len(per_class), per_class)
    images = 1 / np.square(weights).sum()
    gains = rng.choice([1, -1, 0], (2000, len(weights)), p=[wins, losses, 1 - wins - losses])
    for truth, intervals in {
        wins - losses: [gain_interval(each @ weights, abs(each) @ weights, images) for each in gains],
        1 - losses: [score_interval(min(1, (each >= 0) @ weights), images) for each in gains],
    }.items():
        assert np.mean([low <= truth <= high for low, high in intervals]) > 0.92


@pytest.fixture(scope="module")
def on_devices(sites, tmp_path_factory):
    replies, folder = [], tmp_path_factory.mktemp("fleet")

    def record(message, reply_to):
        replies.append(reply := reply_to(message))
        return reply

    grid = {"devices": device_configs(sites, MIXED), "intercept": record}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("fedflower.server.survey.describing.MOST_FILLER_BYTES", 2**18)
        return answer(folder / "plan", FROZEN, grid), [reply.content for reply in replies], folder / "plan"


def test_no_pixel_single_feature_or_file_name_reaches_the_server(sites, simulated, on_devices):
    found, replies, _ = on_devices
    assert found.site_scores == simulated.site_scores and found.pays == simulated.pays
    run = load_run(simulated.trained_model)
    data = Inputs.load(run.config).dataset
    images = np.concatenate([data.train.images, data.test.images])
    received = b"".join(recorddict_to_proto(content).SerializeToString() for content in replies)
    assert b"scan-" not in received and sites.encode() not in received
    assert not any(image.tobytes() in received or image[..., 0].tobytes() in received for image in images)

    # No vector points at an image's feature, and nor does the difference of two that were asked for in turn.
    arrays = [
        a for content in replies for record in content.array_records.values() for a in from_record(record).values()
    ]
    vectors = normalize(np.concatenate([a.T for a in arrays if a.ndim == 2 and len(a) == 96 and a.dtype.kind == "f"]))
    differences = normalize((vectors[:, None] - vectors).reshape(-1, 96).round(9))
    assert len(vectors) >= 12 and np.abs(np.vstack([vectors, differences]) @ features(run, images).T).max() < 0.9999
    told = {name for content in replies for record in content.array_records.values() for name in record}
    assert not told & {"labels", "suggested", "doubt", "hashes"}


def test_a_fleets_answer_is_not_reused_for_other_images(sites, on_devices, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedflower.server.survey.describing.MOST_FILLER_BYTES", 2**18)
    shutil.copytree(sites, changed := tmp_path / "sites")
    grid = {"devices": device_configs(changed, MIXED)}
    assert answer(on_devices[2], FROZEN, grid) == on_devices[0]
    next((changed / "west" / "digit-5").iterdir()).unlink()
    with pytest.raises(InputError, match="differs in the images"):
        answer(on_devices[2], FROZEN, grid)


@pytest.mark.slow
def test_three_supernodes_give_the_simulations_answer(sites, tmp_path):
    frozen = {"model": "cnn", "strategy": "ridge", "image-size": 8}
    expected = answer(tmp_path / "simulated", frozen | {"dataset": sites})
    own = {index: {"dataset": f"{sites}/{name}"} for index, name in enumerate(MIXED)}
    with LiveFleet(tmp_path / "fleet", 3, own, names=list(MIXED)) as fleet:
        # Hiding takes five times the messages, so only the deployed run is hidden here. tests/blind has the answer's.
        options = ("--superlink", "fleet", *as_options(frozen | {"blind-server": "off"}), "--out", tmp_path / "plan")
        done = fedflower("recommend", *options, env=fleet.env)
        assert done.returncode == 0, done.stderr
        deployed = fedflower(*shlex.split(expected.command)[1:], "--out", tmp_path / "run", env=fleet.env)
    found = json.loads((tmp_path / "plan" / "recommendation.json").read_text())
    assert (found["pays"], found["site_scores"]) == (expected.pays, expected.site_scores)
    assert done.stdout.lstrip().startswith(expected.answer[0]) and "the links as they were measured" in done.stdout
    assert [line.partition(",")[0] for line in (tmp_path / "plan" / "links.csv").read_text().split()] == [
        "client",
        *MIXED,
    ]
    assert deployed.returncode == 0, deployed.stderr
    run = load_run(tmp_path / "run")
    assert run.info["blind"] and run.metrics[0]["balanced_accuracy"] == pytest.approx(expected.best.score)
