"""`plan` and `advise` with a links table."""

import json

import pytest

from fedflower.cli.advise import advise
from fedflower.cli.plan import plan
from tests.support.real_flower import SMALL, as_options
from tests.support.stored_runs import invoke


@pytest.fixture
def links(tmp_path):
    (tmp_path / "links.csv").write_text("client,upload-mbps,download-mbps\nserver,800,800\ndefault,8,80\n")
    return tmp_path / "links.csv"


def test_advise_times_each_option_and_considers_full_participation(links):
    advice = json.loads(invoke(advise, "--clients", 20, "--links", links, "--model-mb", 10, "--json").stdout)
    seconds = {option["name"]: option["round_seconds"] for option in advice["options"]}
    # The server sends 20 or 60 models at 100 MB/s, and each client then uploads one at 1 MB/s.
    assert seconds["fedavg, all 20 per round"] == pytest.approx(2 + 10)
    assert next(time for name, time in seconds.items() if "ring" in name) == pytest.approx(6 + 10)


def test_plan_tells_the_bottleneck_and_the_noise(links):
    settings = SMALL | {"links": links, "fraction-train": 1.0, "dp-level": "image", "batch-size": 10}
    printed = invoke(plan, *as_options(settings)).stdout
    assert "the bottleneck is a site's link" in printed
    assert "sampling rate 0.333, 12 steps" in printed
