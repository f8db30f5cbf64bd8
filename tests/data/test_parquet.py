"""Parquet files: their splits, hidden labels and image paths."""

import io
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fedflower.base.errors import InputError
from fedflower.data.cache import image_names
from tests.support import ROOT
from tests.support.data_sets import (
    by_shade,
    contents,
    load,
    owners_by_shade,
    owners_of_test_images,
    png,
    shades,
    write_parquet,
)

CIFAR = ROOT.parent / "shared" / "data" / "cifar10"


def test_parquet_with_text_labels_other_names_and_a_hidden_test_split(root):
    def write(name, images, animals):
        columns = {"scan": list(map(png, images)), "animal": pa.array(animals, pa.string())}
        pq.write_table(pa.table({**columns, "client": [7] * len(images)}), root / name)

    write("train-00000.parquet", [0, 1], ["dog", "cat"])
    write("validation-00000.parquet", [2], ["dog"])
    write("test-00000.parquet", [3], [None])
    dataset = load(root, partition="natural")
    assert (dataset.classes, dataset.owner_names) == (("cat", "dog"), ("7",))
    assert (by_shade(dataset, dataset.train), by_shade(dataset, dataset.test)) == ({0: "dog", 1: "cat"}, {2: "dog"})
    with pytest.raises(InputError, match="Did you mean 'animal'"):
        load(root, label_column="animl")
    write("validation-00000.parquet", [4, 5], ["cat", "cat"])
    assert shades(load(root, partition="natural").test) == [4, 5]
    assert shades(load(root / "validation-00000.parquet").train) == [4, 5]
    (root / "train-00000.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match="as Parquet"):
        load(root)


@pytest.mark.skipif(not CIFAR.is_dir(), reason="needs CIFAR-10 as Parquet in ../shared/data/cifar10")
def test_cifar10_decodes_to_the_files_own_pixels():
    dataset = load(CIFAR / "test.parquet")
    last = pq.read_table(CIFAR / "test.parquet").slice(9999).to_pylist()[0]
    np.testing.assert_array_equal(dataset.train.images[-1], Image.open(io.BytesIO(last["img"]["bytes"])))
    assert (dataset.train.labels[-1], dataset.classes[0]) == (last["label"], "airplane")
    assert np.bincount(dataset.train.labels).tolist() == [1000] * 10
    assert dataset.mean == pytest.approx((0.491, 0.482, 0.447), abs=0.01)


def write_files(root, paths):
    """The first holds the shades 0 and 1, the next 2 and 3, and so on."""
    for number, path in enumerate(paths.split()):
        write_parquet(root / f"{path}.parquet", [2 * number, 2 * number + 1], label=["a", "b"])


@pytest.mark.parametrize(
    ("name", "column", "values"),
    [
        ("all", "split", ["train", "test"]),
        ("test", "Usage", ["Training", "Testing"]),
        ("train_test", "is_test", [False, True]),
        ("all", "set", ["train", "val"]),
    ],
)
def test_a_column_says_the_split(root, name, column, values):
    splits = [values[shade % 3 == 2] for shade in range(90)]
    write_parquet(root / f"{name}.parquet", range(90), label=[0, 1] * 45, **{column: splits})
    dataset = load(root, test_share=0.2)
    assert (len(dataset.train), shades(dataset.test)) == (60, list(range(2, 90, 3)))


@pytest.mark.parametrize(
    ("paths", "train", "test"),
    [
        ("latest/train latest/test", [0, 1], [2, 3]),
        ("data contest latest", [2, 3, 0, 1, 4, 5], None),
        ("train contest_val", [0, 1], [2, 3]),
        ("train/test_tubes train/valid_scans test/part-0", [0, 1, 2, 3], [4, 5]),
        ("test/train-00000-of-00001 test/test-00000-of-00001", [0, 1], [2, 3]),
        ("blood_test_train blood_test_test", [0, 1], [2, 3]),
        ("trainset testset", [0, 1], [2, 3]),
        ("pets pets_test", [0, 1], [2, 3]),
        ("train dev", [0, 1], [2, 3]),
        ("train test validation unlabeled-00000", [0, 1], [2, 3]),
        ("split=train/0 split=test/0", [0, 1], [2, 3]),
        ("blood_test_1 blood_test_2", [0, 1, 2, 3], None),
    ],
)
def test_paths_say_the_split(root, paths, train, test):
    write_files(root, paths)
    dataset = load(root)
    assert (shades(dataset.train), dataset.test and shades(dataset.test)) == (train, test)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("hospital covid_test_centre", "may be test data.*test-split = test"),
        ("train test blood_test", "blood_test.parquet may be test data"),
        ("train/0 train/test test/0", "says both train and test"),
        ("train_val test", "all test or validation files"),
    ],
)
def test_unclear_paths_are_refused(root, paths, message):
    write_files(root, paths)
    with pytest.raises(InputError, match=message):
        load(root)


def test_a_column_outweighs_a_word_and_is_refused_against_a_whole_name(root):
    write_parquet(root / "north.parquet", [0, 1], label=["a", "b"], split=["train", "test"])
    write_parquet(root / "val_di_sole.parquet", [2, 3], label=["a", "b"], split=["test", "train"])
    assert shades(load(root).test) == [1, 2]
    (root / "val_di_sole.parquet").rename(root / "test.parquet")
    with pytest.raises(InputError, match="split-column = split"):
        load(root)
    assert shades(load(root, split_column="split").test) == [1, 2]
    assert shades(load(root, split_column="none").test) == [2, 3]


@pytest.mark.parametrize(
    "hidden", [[-1, -1], [None, None], [float("nan")] * 2, ["", ""], ["unknown"] * 2, [99, 99], None]
)
def test_hidden_test_labels_are_never_scored(root, hidden):
    write_parquet(root / "train.parquet", range(10), label=[0, 1] * 5)
    write_parquet(root / "test.parquet", [10, 11], **({"label": hidden} if hidden else {}))
    dataset = load(root, test_share=0.2)
    assert (dataset.classes, len(dataset.train) + len(dataset.test), len(dataset.skipped)) == (("0", "1"), 10, 2)
    assert max(shades(dataset.test)) < 10


def test_one_label_for_all_test_rows_is_refused(root):
    write_parquet(root / "train.parquet", range(10), label=[0, 1] * 5)
    write_parquet(root / "test.parquet", range(10, 20), label=[0] * 10)
    with pytest.raises(InputError, match=r"hidden labels.*test-split"):
        load(root)
    assert len(load(root, test_split="test").test) == 10


def test_minus_one_may_be_a_class_or_no_label(root):
    write_parquet(root / "a.parquet", range(4), label=[-1, 1, -1, 1])
    assert set(load(root).classes) == {"-1", "1"}
    write_parquet(root / "a.parquet", range(4), label=[-1, 0, 1, 2])
    with pytest.raises(InputError, match=r"missing-labels = -1 .* missing-labels = none"):
        load(root)
    assert contents(load(root, missing_labels=-1))[0] == {1: "0", 2: "1", 3: "2"}
    assert "-1 is taken for a class" in load(root, missing_labels="-l").notes[0]
    assert contents(load(root, missing_labels="none"))[0] == {0: "-1", 1: "0", 2: "1", 3: "2"}


def test_a_frame_with_its_index_and_partitioned_columns(root):
    frame = pd.DataFrame({"image": map(png, range(4)), "animal": list("abab"), "center": list("nnss")}, [7, 3, 5, 1])
    frame.to_parquet(root, partition_cols=["center"])
    dataset = load(root, partition="natural", client_column="center")
    assert (contents(dataset)[0], owners_by_shade(dataset)) == (dict(enumerate("abab")), dict(enumerate("nnss")))


def test_categorical_columns(root):
    columns = {"label": list("abab"), "split": ["train", "train", "test", "test"], "site": list("nssn")}
    pd.DataFrame(columns, dtype="category").assign(image=list(map(png, range(4)))).to_parquet(root / "all.parquet")
    dataset = load(root, partition="natural")
    assert contents(dataset) == ({0: "a", 1: "b"}, {2: "a", 3: "b"})
    assert owners_of_test_images(dataset) == {2: "s", 3: "n"}


def test_images_inside_a_zip_file(root):
    with zipfile.ZipFile(root / "all.zip", "w") as archive:
        for shade in range(70):
            archive.writestr(f"my photos/{shade}.png", png(shade))
    archives = [root / "all.zip", "all.zip"] * 35 + ["all.zip", "gone.zip"]
    images = [{"bytes": None, "path": f"zip://my photos/{n}.png::{file}"} for n, file in enumerate(archives)]
    pq.write_table(pa.table({"image": images, "label": [0, 1] * 36}), root / "all.parquet")
    with pytest.raises(InputError, match=r"(?s)has no my photos/70\.png.*cannot open gone\.zip"):
        load(root)
    assert shades(load(root, skip_unreadable=True).train) == list(range(70))


def test_an_image_is_named_by_its_row_and_its_file(tmp_path):
    cells = [{"bytes": png(0), "path": "cat.png"}, {"bytes": png(1), "path": None}]
    pq.write_table(pa.table({"image": cells, "label": [0, 1]}), tmp_path / "pets.parquet")
    names = image_names(load(tmp_path / "pets.parquet"), "train")
    assert [name.partition("pets.parquet ")[2] for name in names] == ["row 0 (cat.png)", "row 1"]
