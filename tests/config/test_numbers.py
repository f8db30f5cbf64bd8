"""Whole numbers that may be read in two ways."""

import pytest

from fedflower.base.errors import InputError
from fedflower.config.files import load_config


@pytest.fixture(params=["--set", "file"])
def typed(request, tmp_path):
    def load(key, text):
        (tmp_path / "run.toml").write_text(f"{key} = {text}\n")
        config = (
            load_config(None, [f"{key}={text}"]) if request.param == "--set" else load_config(tmp_path / "run.toml")
        )
        return config.to_dict()[key]

    return load


@pytest.mark.parametrize(
    ("key", "text", "meanings"),
    [
        ("num-clients", "1.000", "1 or 1000"),
        ("num-server-rounds", "+2.000", "2 or 2000"),
        ("samples-per-client", "150.000", "150 or 150000"),
    ],
)
def test_a_point_that_may_group_thousands_is_refused(typed, key, text, meanings):
    with pytest.raises(InputError, match=f"{key} = .* can mean {meanings}"):
        typed(key, text)


@pytest.mark.parametrize("text", ["1.500", "1,000", "1 000", "1.000.000"])
def test_other_groupings_give_no_number(typed, text):
    with pytest.raises(InputError, match="num-clients"):
        typed("num-clients", text)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("num-clients", "100.0", 100),
        ("num-clients", "1_000", 1000),
        ("num-clients", "1e3", 1000),
        ("fraction-train", "1.000", 1.0),
    ],
)
def test_numbers_with_one_meaning_are_read(typed, key, text, value):
    assert repr(typed(key, text)) == repr(value)
