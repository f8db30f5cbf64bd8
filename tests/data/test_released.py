"""The readers' functions of version 0.1.0, at their old paths."""

import pytest

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import arrow, folders, label_table, names, source
from fedflower.data.files import list_folder
from tests.support.data_sets import png, write_images, write_parquet


def summary(read):
    return read.classes, read.train.labels.tolist(), read.test.labels.tolist(), len(read.passed_over)


def test_each_reader_still_gives_a_source(root, tmp_path):
    import datasets

    write_images(root, "train/cat/0.png train/dog/1.png test/dog/2.png cover.png")
    assert summary(folders.read_folders(list_folder(root), False)) == (("cat", "dog"), [0, 1], [1], 1)

    (root / "t.csv").write_text("file,label,split\na.png,cat,train\nb.png,dog,train\nc.png,dog,test\n")
    files = label_table.read_label_table(root / "t.csv", Config())
    assert summary(source.source_of_files(files, None, ["cover.png"])) == (("cat", "dog"), [0, 1], [1], 1)

    labels = {"train": ["cat", "dog"], "test": ["dog"]}
    tables = {
        split: datasets.Dataset.from_dict({"image": [png(0)] * len(own), "label": own}) for split, own in labels.items()
    }
    assert summary(arrow.source_of_tables(tables, "mine", Config())) == (("cat", "dog"), [0, 1], [1], 0)

    for split, own in labels.items():
        write_parquet(root / f"{split}.parquet", range(len(own)), label=own)
    read = arrow.read_parquet(sorted(root.glob("*.parquet")), root, tmp_path, Config())
    assert summary(read) == (("cat", "dog"), [0, 1], [1], 0)


def test_columns_and_splits_are_still_chosen():
    assert source.testing_split(["train", "validation"]) == "validation"
    assert names.client_column(["file", "Site"], "t.csv") == "Site"
    assert names.choose_column("label-column", "", ["age", "Class"], names.LABEL_COLUMNS, ["age", "Class"]) == "Class"
    with pytest.raises(InputError, match="label-column"):
        names.choose_column("label-column", "", ["age", "dx"], names.LABEL_COLUMNS, ["age", "dx"])
