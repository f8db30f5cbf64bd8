"""Label tables and arrays as public sets and labelling tools write them, read with no key."""

import json

import numpy as np
import pytest

from fedflower.base.errors import InputError
from tests.support.data_sets import contents, load, load_unaided, owners_by_shade, shades, write_images, write_parquet

PETS = {0: "cat", 1: "dog", 2: "fox", 3: "cat"}


def with_table(root, text, name="labels.csv", encoding="utf-8"):
    write_images(root, "0.png 1.png 2.png 3.png")
    (root / name).write_bytes(text.encode(encoding))
    return root / name


def labelled(root, labels, **options):
    return with_table(
        root, "file,label\n" + "".join(f'{n}.png,"{label}"\n' for n, label in enumerate(labels)), **options
    )


@pytest.mark.parametrize("cell", ["cat;dog", "ant|bee", "cat, dog", "cat dog", "cat+dog", "['ant', 'bee']", "[0, 1]"])
def test_a_cell_with_several_labels_is_refused(root, cell):
    table = labelled(root, ["cat", "dog", cell, "cat"])
    with pytest.raises(InputError, match=r"2\.png has .*several labels.*class-names = distinct"):
        load_unaided(table)
    assert contents(load_unaided(table, class_names="distinct"))[0][2] == cell


@pytest.mark.parametrize("cell", ["tench, Tinca tinca", "T-shirt/top", "hot dog", "(0, 10]", "A+"])
def test_a_name_with_a_mark_in_it_is_one_label(root, cell):
    assert contents(load_unaided(labelled(root, ["cat", "dog", cell, "cat"])))[0][2] == cell


def test_a_column_of_lists_is_refused(root):
    write_parquet(root / "set.parquet", range(2), labels=[["cat", "dog"], ["cat"]], source=["web", "web"])
    with pytest.raises(InputError, match="'labels' can hold several labels"):
        load(root)


@pytest.mark.parametrize(
    "labels",
    [
        ["sea lion", "sea otter", "sea lion", "sea otter"],
        ["sea lion", "sea otter", "polar bear", "brown bear"],
        ["great white shark", "seal", "sea otter", "seal"],
    ],
)
@pytest.mark.parametrize("line", ["{n}.png {label}", "{label} {n}.png", "{n}  {label}"])
@pytest.mark.parametrize("header", [False, True])
def test_no_word_of_a_label_is_dropped(root, labels, line, header):
    titles = "label file\n" if line.startswith("{label}") else "file label\n"
    text = titles * header + "\n".join(line.format(n=n, label=label) for n, label in enumerate(labels))
    dataset = load_unaided(with_table(root, text, "list.txt"))
    assert (contents(dataset)[0], dataset.owners) == (dict(enumerate(labels)), None)


def test_a_split_may_follow_a_label_of_several_words(root):
    table = with_table(root, "0.png sea lion train\n1.png seal train\n2.png sea lion test\n", "list.txt")
    assert contents(load_unaided(table)) == ({0: "sea lion", 1: "seal"}, {2: "sea lion"})


def test_words_that_may_be_a_label_and_a_client_are_refused_until_a_key_says(root):
    table = with_table(root, "0.png red apple\n1.png red pear\n2.png green apple\n3.png green pear\n", "list.txt")
    with pytest.raises(InputError, match=r"class-names = distinct.*partition = natural"):
        load_unaided(table)
    assert len(load_unaided(table, class_names="distinct").classes) == 4
    assert load(table, partition="natural").owner_names == ("apple", "pear")


@pytest.mark.parametrize(
    ("name", "encoding"), [("pêche", "cp1252"), ("良品", "shift_jis"), ("良品", "gbk"), ("kuş", "cp1254")]
)
def test_an_encoding_without_confidence_is_asked_for(root, name, encoding):
    table = labelled(root, [name, "dog", "dog", name], encoding=encoding)
    with pytest.raises(InputError, match="set table-encoding"):
        load_unaided(table)
    assert contents(load_unaided(table, table_encoding=encoding))[0][0] == name


def test_an_encoding_with_confidence_is_read(root):
    labels = ["поверхность без видимых дефектов", "царапина на поверхности", "скол на краю детали", "трещина"]
    dataset = load_unaided(labelled(root, labels, encoding="cp1251"))
    assert contents(dataset)[0] == dict(enumerate(labels))


def test_an_encoding_that_touches_no_name_needs_no_confidence(root):
    table = with_table(root, "file,label,note\n0.png,cat,pêche\n1.png,dog,\n", encoding="cp1252")
    assert load_unaided(table).classes == ("cat", "dog")


@pytest.mark.parametrize(
    "text",
    [
        "image,cat,dog,fox,UNK\n0,1.0,0.0,0.0,0.0\n1,0.0,1.0,0.0,0.0\n2,0.0,0.0,1.0,0.0\n3,1.0,0.0,0.0,0.0",
        "filename, cat, dog, fox\n0.png, 1, 0, 0\n1.png, 0, 1, 0\n2.png, 0, 0, 1\n3.png, 1, 0, 0",
        ";file;cat;dog;fox;patient_id\n0;0.png;TRUE;;;a\n1;1.png;;TRUE;;b\n2;2.png;;;TRUE;c\n3;3.png;TRUE;;;c",
    ],
)
def test_a_column_per_class(root, text):
    assert contents(load_unaided(with_table(root, text))) == (PETS, None)


def test_class_columns_beside_a_split_flag_or_named_like_one(root):
    table = with_table(root, "file,bus,train,van\n0.png,1,0,0\n1.png,0,1,0\n2.png,0,0,1")
    assert contents(load_unaided(table)) == ({0: "bus", 1: "train", 2: "van"}, None)
    table = with_table(root, "file,bus,van,is_test\n0.png,1,0,0\n1.png,0,1,0\n2.png,0,1,1")
    assert contents(load_unaided(table)) == ({0: "bus", 1: "van"}, {2: "van"})


def test_unclear_class_columns_are_refused_with_advice_that_gives_the_classes(root):
    with pytest.raises(InputError, match="line 3 has several labels, 'cat' and 'dog'"):
        load_unaided(with_table(root, "file,cat,dog\n0.png,1,0\n1.png,1,1"))
    with pytest.raises(InputError, match="line 3 has no label"):
        load_unaided(with_table(root, "file,cat,dog\n0.png,1,0\n1.png,0,0\n2.png,0,1"))
    with pytest.raises(InputError, match="line 22 has '#N/A' for the class 'dog'"):
        load_unaided(with_table(root, "file,cat,dog\n" + "0.png,1.0E+00,0\n1.png,0,1\n" * 10 + "2.png,0,#N/A"))
    table = with_table(root, "file,cat,dog,fox,sex\n0.png,1,0,0,m\n1.png,0,1,0,f\n2.png,0,0,1,m\n3.png,1,0,0,m")
    with pytest.raises(InputError, match='label-column = "cat,dog,fox"'):
        load_unaided(table)
    assert contents(load_unaided(table, label_column="cat,dog,fox")) == (PETS, None)
    assert load_unaided(table, label_column="cat").classes == ("0", "1")


def as_csv(rows):
    return "file_name,label\n" + "".join(f"{file},{label}\n" for file, label in rows)


def as_json_lines(rows):
    return "".join(json.dumps({"file_name": file, "label": label}) + "\n" for file, label in rows)


def as_roboflow(rows):
    present = sorted({label for _, label in rows} | {"dog"})
    lines = [[file, *(str(int(label == each)) for each in present)] for file, label in rows]
    return "\n".join(map(", ".join, [["filename", *present], *lines]))


@pytest.mark.parametrize(
    ("name", "write"), [("metadata.csv", as_csv), ("metadata.jsonl", as_json_lines), ("_classes.csv", as_roboflow)]
)
@pytest.mark.parametrize(("train", "test", "below"), [("train", "test", ""), ("data/train", "data/valid", "images/")])
def test_a_table_in_the_folder_of_each_split(root, name, write, train, test, below):
    write_images(root, f"{train}/{below}0.png {train}/{below}1.png {test}/{below}0.png")
    (root / train / name).write_text(write([(f"{below}0.png", "cat"), (f"{below}1.png", "dog")]))
    (root / test / name).write_text(write([(f"{below}0.png", "dog")]))
    assert contents(load_unaided(root)) == ({0: "cat", 1: "dog"}, {2: "dog"})


def test_a_table_in_the_folder_of_each_site_or_class(root):
    write_images(root, "a/0.png a/1.png b/0.png")
    (root / "a/metadata.csv").write_text(as_csv([("0.png", "cat"), ("1.png", "dog")]))
    (root / "b/metadata.csv").write_text(as_csv([("0.png", "dog")]))
    dataset = load_unaided(root)
    assert (contents(dataset)[0], owners_by_shade(dataset)) == (
        {0: "cat", 1: "dog", 2: "dog"},
        {0: "a", 1: "a", 2: "b"},
    )
    for folder in "ab":
        (root / folder / "metadata.csv").write_text("file_name,text\n0.png,A caption\n")
    assert load_unaided(root).classes == ("a", "b")


@pytest.mark.parametrize(
    "start",
    [
        "C:\\Users\\me\\photos\\",
        "\\\\nas\\Share\\Photos\\",
        "/home/me/pets/",
        "file:///C:/My%20Files/photos/",
        "../input/",
    ],
)
@pytest.mark.parametrize("below", ["", "photos/"])
def test_paths_from_another_machine(root, start, below):
    write_images(root, f"{below}cat/1.jpg {below}dog/1.jpg")
    slash = start[-1]
    (root / "t.csv").write_text(f"file,label\n{start}cat{slash}1.jpg,a\n{start}Dog{slash}1.JPG,b\n")
    assert contents(load_unaided(root / "t.csv"))[0] == {0: "a", 1: "b"}


def test_a_missing_file_is_not_replaced_by_its_namesake(root):
    write_images(root, "cat/1.jpg dog/1.jpg cat/2.jpg")
    (root / "t.csv").write_text("file,label\nC:\\p\\cat\\1.jpg,a\nC:\\p\\dog\\1.jpg,b\nC:\\p\\dog\\2.jpg,b\n")
    with pytest.raises(InputError, match=r"dog/2\.jpg: no such file"):
        load_unaided(root / "t.csv")


def test_an_id_names_the_picture_and_not_its_mask(root):
    write_images(root, "images/a.png images/b.png masks/a.png masks/b.png")
    (root / "t.csv").write_text("image_id,label\na,cat\nb,dog\n")
    assert contents(load_unaided(root / "t.csv"))[0] == {0: "cat", 1: "dog"}


def flat(shades, shape):
    return np.stack([np.full(shape, shade, dtype=np.uint8) for shade in shades])


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3), (8, 8, 1), (3, 8, 8)])
@pytest.mark.parametrize(("images", "labels"), [("{}_images", "{}_labels"), ("x_{}", "y_{}")])
def test_arrays_as_medmnist_and_keras_ship_them(root, shape, images, labels):
    arrays = {}
    for split, own in {"train": range(100), "val": [100], "test": [101, 102]}.items():
        arrays[images.format(split)], arrays[labels.format(split)] = flat(own, shape), np.array(own)[:, None] % 3
    np.savez_compressed(root / "set.npz", **arrays)
    assert contents(load_unaided(root / "set.npz")) == ({n: str(n % 3) for n in range(100)}, {101: "2", 102: "0"})
    assert load_unaided(root).fingerprint == load_unaided(root / "set.npz").fingerprint


def test_arrays_of_floats_with_named_classes_and_sites(root):
    images = flat([0, 51, 255], (8, 8, 3)) / 255
    np.savez(root / "a.npz", images=images, labels=np.eye(2)[[1, 0, 1]], classes=["dog", "cat"], site=list("aab"))
    dataset = load_unaided(root / "a.npz")
    assert (contents(dataset)[0], dataset.owner_names) == ({0: "cat", 51: "dog", 255: "cat"}, ("a", "b"))
    np.savez(root / "b.npz", X=flat([3, 200], (8, 8)).astype(np.int64), y=[b"a", b"b"])
    assert shades(load_unaided(root / "b.npz").train) == [3, 200]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": flat([0, 1], (8, 8, 8)), "labels": [0, 1]}, "no stack of flat images"),
        ({"images": flat([0, 1], (8, 8)), "labels": [[0, 1], [1, 1]]}, "row 1 has several labels"),
        ({"images": flat([0, 1], (8, 8)), "labels": [0]}, "2 train images, and 1 labels"),
        ({"images": flat([0, 1], (8, 8)), "labels": np.array([{}, {}])}, "arrays of numbers or text"),
        ({"images": flat([0, 1], (64,)), "labels": [0, 1]}, "need the shape"),
        ({"images": flat([0, 1], (8, 8))}, "no column left for the label"),
    ],
)
def test_unusable_arrays_are_refused(root, arrays, message):
    np.savez(root / "set.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_unaided(root / "set.npz")
