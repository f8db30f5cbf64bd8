"""Label tables as pandas and the csv module write them come back equal, or are refused with the cause."""

import csv

import pandas as pd
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from fedflower.base.errors import InputError
from tests.support.data_sets import contents, load, write_images

CLASSES = ["cat", "golden retriever", "cat, tabby", 'say "hi"', "a;b", "café", "#1", "0", "1", "17", "train", "NA"]
COUNT = 14


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    write_images(folder, " ".join(f"p/s{shade}.png" for shade in range(COUNT)))
    return folder


@st.composite
def frames(draw):
    """A frame in any order of rows and columns, with the class and the split of each shade."""
    classes = draw(st.lists(st.sampled_from(CLASSES), min_size=2, max_size=4, unique=True))
    path = draw(st.sampled_from(["p/s{}.png", "s{}.png", "p/s{}", "s{}", "p\\s{}.png"]))
    has_split, order = draw(st.booleans()), draw(st.permutations(range(COUNT)))
    labels = {shade: classes[shade % len(classes)] for shade in range(COUNT)}
    tested = {shade for shade in range(COUNT) if has_split and shade >= 10}
    columns = {
        draw(st.sampled_from(["file", "image_id", "Scan"])): [path.format(shade) for shade in range(COUNT)],
        draw(st.sampled_from(["label", "Class", "diagnosis"])): list(labels.values()),
    }
    if has_split:
        columns[draw(st.sampled_from(["split", "usage"]))] = ["test" if at in tested else "train" for at in labels]
    frame = pd.DataFrame(columns).iloc[order][draw(st.permutations(list(columns)))]
    expected = {s: c for s, c in labels.items() if s not in tested}, {s: labels[s] for s in tested} or None
    return frame.reset_index(drop=True) if draw(st.booleans()) else frame, expected


thorough = settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])


@thorough
@given(
    case=frames(),
    options=st.fixed_dictionaries(
        {
            "sep": st.sampled_from(",;\t| "),
            "index": st.booleans(),
            "header": st.booleans(),
            "index_label": st.sampled_from([None, "index"]),
            "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
            "lineterminator": st.sampled_from(["\n", "\r\n"]),
            "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
        }
    ),
)
def test_pandas(folder, case, options):
    frame, expected = case
    # Among ids, nothing tells whether the spaces or the semicolons part the cells.
    assume(options["sep"] != " " or "a;b" not in expected[0].values())
    frame.to_csv(folder / "t.csv", **options)
    assert contents(load(folder / "t.csv", class_names="distinct")) == expected


@thorough
@given(
    case=frames(),
    dialect=st.sampled_from(csv.list_dialects()),
    has_header=st.booleans(),
    newline=st.sampled_from(["", "\r\n"]),
    has_extra=st.booleans(),
)
def test_the_csv_module(folder, case, dialect, has_header, newline, has_extra):
    frame, expected = case
    if has_extra:
        frame = frame.assign(age=[30 + row % 3 for row in range(COUNT)])
    with (folder / "t.csv").open("w", encoding="utf-8", newline=newline) as stream:
        csv.writer(stream, dialect).writerows([list(frame)] * has_header + frame.to_numpy().tolist())
    try:
        assert contents(load(folder / "t.csv", class_names="distinct")) == expected
    except InputError as error:
        assert has_extra and (not has_header or "diagnosis" in frame) and "label-column" in str(error)
