"""CSV files of labels."""

import pytest

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import load_dataset, with_stored_range
from tests.support.data_sets import by_shade, contents, load, owners_by_shade, owners_of_test_images, write_images

CLEAN = "file,label,client\np/1.png,café,x\np/2.png,dog,y\np/3.png,dog,y\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", " ").replace("\n", "\r").encode(),
        CLEAN.replace("/", "\\").replace("é", "e\u0301").replace(",", " , ").encode(),
        f"```csv\n{CLEAN}```\n".replace("3.png,dog", "3.png,\uff24og.").encode(),
        CLEAN.partition("\n")[2].encode(),
        f"sep=,\nOur photos,,\nExported,today,\n,,\n{CLEAN}\n# checked\n{CLEAN}".encode(),
        ',Client ID,Class,File name\n0,y,"dog",p/3.png\n1,x,café,./p/1.png\n2,y,dog,p/2.png\n'.encode(),
    ],
)
def test_label_tables_as_people_save_them(root, content):
    write_images(root, "p/1.png p/2.png p/3.png")
    (root / "labels.csv").write_bytes(content)
    dataset = load(root / "labels.csv", partition="natural")
    assert by_shade(dataset, dataset.train) == {0: "café", 1: "dog", 2: "dog"}
    assert owners_by_shade(dataset) == {0: "x", 1: "y", 2: "y"}
    assert load(root, partition="natural").fingerprint == dataset.fingerprint


def test_a_table_with_its_own_columns_splits_and_numbers(root):
    write_images(root, "1.png 2.png 3.png")
    (root / "t.csv").write_text("scan;grade;note;split\n1.png;1.0E+01;a;train\n2.png;2,0;b;Train\n3.png;2;c;val\n")
    with pytest.raises(InputError, match="Set label-column"):
        load(root)
    dataset = load(root, label_column="Grade")
    assert (dataset.classes, by_shade(dataset, dataset.test)) == (("2", "10"), {2: "2"})


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "no rows"),
        ("1.png,a\n2.png,\n", "line 3 has no label"),
        ("1.png,a\n2.png,#N/A\n", "line 3 has no label, only '#N/A'"),
        ("1.png,a\n1.png,b\n", "lines 2 and 3 disagree"),
        ("1.png,cat, tabby\n", "line 2 has more cells"),
        ("1.png,a\n9.png,b\n", r"9\.png: no such file"),
        ('1.png,"a\n2.png,b\n', "quote"),
    ],
)
def test_faulty_tables_name_the_line(root, rows, message):
    write_images(root, "1.png 2.png")
    (root / "t.csv").write_text("file,label\n" + rows)
    with pytest.raises(InputError, match=message):
        load(root / "t.csv")


SPLIT = {0: "cat", 1: "dog"}, {2: "cat"}
WHOLE = {0: "cat", 1: "dog", 2: "cat"}, None


def load_table(root, text, images="0.png 1.png 2.png", **keys):
    """Lines are parted by ` / `."""
    write_images(root, images)
    (root / "t.csv").write_text(text.replace(" / ", "\n") + "\n")
    return load(root / "t.csv", **keys)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.png,cat,train / 1.png,dog,train / 2.png,cat,test", SPLIT),
        ("train,0.png,cat / train,1.png,dog / val,2.png,cat", SPLIT),
        ("7,0.png,cat,train / 3,1.png,dog,train / 5,2.png,cat,test", SPLIT),
        ("0,0.png,cat / 1,1.png,dog / 2,2.png,cat", WHOLE),
        (",0,1 / 0,0.png,cat / 1,1.png,dog / 2,2.png,cat", WHOLE),
        ("Unnamed: 0,scan,animal / 0,0.png,cat / 1,1.png,dog / 2,2.png,cat", WHOLE),
        (",label / 0.png,cat / 1.png,dog / 2.png,cat", WHOLE),
        ("file,label / 1,0.png,cat / 2,1.png,dog / 3,2.png,cat", WHOLE),
        ("file,animal,Usage / 0.png,cat,Training / 1.png,dog,Training / 2.png,cat,Testing", SPLIT),
        ("file,label,is_train / 0.png,cat,1 / 1.png,dog,1 / 2.png,cat,0", SPLIT),
        ("file,label,set,stage / 0.png,cat,A,train / 1.png,dog,B,train / 2.png,cat,B,dev", SPLIT),
        ("file,label,split,old / 0.png,cat,train,test / 1.png,dog,train,train / 2.png,cat,test,train", SPLIT),
        ("file,label,fold / 0.png,cat,0 / 1.png,dog,1 / 2.png,cat,2", WHOLE),
        ("id,label / 0.0,cat / 1.0,dog / 2.0,cat", WHOLE),
        ("Image,Id / 0.png,cat / 1.png,dog / 2.png,cat", WHOLE),
        ("file,level_1 / 0.png,cat / 1.png,dog / 2.png,cat", WHOLE),
        ("id,animal / 0,cat / 1,dog / 2,cat", WHOLE),
        (",image_id,label / 0,2,cat / 1,0,cat / 2,1,dog", WHOLE),
        ("0,cat / 1,dog / 2,cat", WHOLE),
        ("Our photos,2020 / scan,animal / 0,cat / 1,dog / 2,cat", WHOLE),
        ("file,label,split / 0.png,cat,train / 1.png,dog,train / 2.png,,test", (SPLIT[0], None)),
        ("file,label,split / 0.png,cat,train / 1.png,dog,train / 2.png,-1,test", (SPLIT[0], None)),
        ("file,label,split / 0.png,cat,train / 1.png,dog,train / 2.png,?,test", (SPLIT[0], None)),
    ],
)
def test_columns_that_have_one_meaning(root, text, expected):
    assert contents(load_table(root, text)) == expected


@pytest.mark.parametrize(
    ("text", "message", "keys", "expected"),
    [
        ("0.png,cat,a,x / 1.png,dog,a,y / 2.png,cat,b,x", "no header", {"label_column": "column 2"}, WHOLE),
        ("a,0.png,cat / a,1.png,dog / b,2.png,cat", "no header", {"label_column": "column 3"}, WHOLE),
        ("0.png,224,cat / 1.png,224,dog / 2.png,224,cat", "no header", {"label_column": "column 3"}, WHOLE),
        ("0.png,cat,False / 1.png,dog,False / 2.png,cat,True", "no header", {"label_column": "column 2"}, WHOLE),
        ("id,scan,label / 0,2,cat / 1,0,cat / 2,1,dog", "'id', 'scan'", {"image_column": "scan"}, WHOLE),
        ("0.png,cat,tabby / 1.png,dog / 2.png,cat", "line 1 has a cell", {"label_column": "column 2"}, WHOLE),
        (
            "file,class,target / 0.png,cat,1 / 1.png,dog,1 / 2.png,cat,0",
            "'class' and 'target'.*label-column", {"label_column": "class"}, WHOLE,
        ),
        (
            "file,label,a,b / 0.png,cat,train,test / 1.png,dog,train,train / 2.png,cat,test,train",
            "'a' and 'b'.*split-column", {"split_column": "a"}, SPLIT,
        ),
        (
            "file,label,is_valid / 0.png,cat,False / 1.png,dog,False / 2.png,cat,True",
            "split-column = is_valid", {"split_column": "is_valid"}, SPLIT,
        ),
        ("file,label,split / 0.png,cat,0 / 1.png,dog,0 / 2.png,cat,1", "split-column", {"split_column": "none"}, WHOLE),
        (
            "file,label,use / 0.png,cat,Training / 1.png,dog,Training / 2.png,cat,PublicTest",
            "line 4.*'PublicTest'.*test-split", {"test_split": "PublicTest"}, SPLIT,
        ),
        (
            "image,mask,label / 0,1.png,cat / 1,2.png,dog / 2,0.png,cat",
            "image-column to one of 'mask', 'image'", {"image_column": "image"}, WHOLE,
        ),
    ],
)  # fmt: skip
def test_columns_with_two_meanings_are_refused_with_the_key_that_settles_them(root, text, message, keys, expected):
    with pytest.raises(InputError, match=message):
        load_table(root, text)
    assert contents(load_table(root, text, **keys)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,0.png / 1,1.png / 2,2.png", "no header"),
        ("id,file / 0,0.png / 1,1.png / 2,2.png", "label-column"),
        ("file,usage / 0.png,train / 1.png,train / 2.png,test", "no column left for the label"),
        ("0.png / 1.png / 2.png", "no header"),
        ("0.pn,cat / 1.png,dog / 2.png,cat", r"0\.pn: no such file"),
        ("9,cat / 1,dog / 2,cat", "9: no such file"),
        ("file,label,label / 0.png,a,b", "two columns named 'label'"),
    ],
)
def test_no_label_is_made_up_and_no_row_taken_for_a_header(root, text, message):
    with pytest.raises(InputError, match=message):
        load_table(root, text)


def test_client_column_names_the_owner(root):
    text = "file,center,animal,split / 0.png,n,cat,train / 1.png,s,dog,train / 2.png,s,cat,test / 3.png,,dog,test"
    keys = {"images": "0.png 1.png 2.png 3.png", "partition": "natural"}
    with pytest.raises(InputError, match="Set client-column to one of 'center'"):
        load_table(root, text, label_column="animal", **keys)
    dataset = load_table(root, text, client_column="Center", **keys)
    assert (owners_by_shade(dataset), owners_of_test_images(dataset)) == ({0: "n", 1: "s"}, {2: "s", 3: None})
    assert load(root / "t.csv", client_column="center").classes == ("cat", "dog")
    with pytest.raises(InputError, match=r"'user' and 'site'.*client-column"):
        load_table(root, "file,label,site,user / 0.png,a,n,1 / 1.png,b,n,2", partition="natural")


def test_repeated_and_unused_rows_are_listed(root):
    text = "file,label,split / 0.png,cat,train / 0.png,cat,train / 1.png,dog,val / 2.png,cat,test"
    assert load_table(root, text).reading.left_out == {
        "repeats an earlier line": 1,
        "in the unused validation split": 1,
    }


def test_ids_that_look_like_comments_or_numbers(root):
    dataset = load_table(
        root, "id,label / #1,cat / 1.2.840,dog / # checked / 007,cat", "#1.png 1.2.840.png p/7.png 007.jpg"
    )
    assert contents(dataset) == ({0: "cat", 1: "dog", 3: "cat"}, None)


@pytest.mark.parametrize(
    ("images", "suffix"),
    [
        ("train/a.png train/b.png test/a.png", ""),
        ("train_images/a.png train_images/b.png test_images/a.png", ".png"),
        ("train/train/a.png train/train/b.png test/test/a.png", ""),
    ],
)
def test_a_competitions_folder(root, images, suffix):
    write_images(root, images)
    (root / "train.csv").write_text(f"id_code,diagnosis\na{suffix},cat\nb{suffix},dog\n")
    (root / "sample_submission.csv").write_text(f"id_code,diagnosis\na{suffix},cat\n")
    assert contents(load(root)) == contents(load(root / "train.csv")) == (SPLIT[0], None)
    assert load(root).reading.taken["unused images"].startswith("1 that no table names")
    (root / "test.csv").write_text(f"id_code\na{suffix}\n")
    assert load(root).reading.left_out == {"in the test split, without a label": 1}
    (root / "test.csv").write_text(f"id_code,diagnosis\na{suffix},cat\n")
    assert contents(load(root)) == SPLIT


def test_images_in_parts_are_no_classes(root):
    write_images(root, "HAM_images_part_1/a.png HAM_images_part_2/b.png HAM_images_part_2/c.png")
    (root / "metadata.csv").write_text("lesion_id,image_id,dx\nx,a,cat\nx,b,dog\ny,c,cat\n")
    assert contents(load(root, label_column="dx")) == WHOLE


def test_namesakes_need_image_folder(root):
    text, images = "id,label / a,cat / b,dog", "scans/a.png scans/b.png other/a.png other/b.png"
    with pytest.raises(InputError, match=r"other/a\.png or .*scans/a\.png.*image-folder"):
        load_table(root, text, images)
    assert contents(load(root / "t.csv", image_folder="scans")) == (SPLIT[0], None)
    (root / "scans/b.png").unlink()
    with pytest.raises(InputError, match="b: no such file"):
        load(root / "t.csv", image_folder="scans")


@pytest.mark.parametrize(("train", "test"), [("train_images", "test_images"), ("train2017", "val2017")])
def test_folders_with_longer_names_say_the_split_too(root, train, test):
    text = f"{train}/0.png,cat / {train}/1.png,dog / {test}/2.png,cat"
    assert contents(load_table(root, text, f"{train}/0.png {train}/1.png {test}/2.png")) == SPLIT


@pytest.mark.parametrize("mark", ["-1", "#N/A", "to do"])
def test_missing_labels_leaves_marked_rows_out(root, mark):
    dataset = load_table(root, f"file,label / 0.png,cat / 1.png,dog / 2.png,{mark}", missing_labels=f"x, {mark}")
    assert (contents(dataset), dataset.reading.left_out) == ((SPLIT[0], None), {"marked as unlabelled": 1})


def test_a_table_that_is_not_read_is_named(root):
    write_images(root, "p1/0.png p2/1.png")
    (root / "metadata.csv").write_text("file,label\np1/0.png,cat\np2/1.png,dog\n")
    assert "nothing is read from 'metadata.csv'" in load(root).notes[0]
    assert contents(load(root / "metadata.csv")) == (SPLIT[0], None)


def test_folders_say_the_split_where_no_column_does(root):
    dataset = load_table(
        root, "train/0.png,cat / train/1.png,dog / test/2.png,cat", "train/0.png train/1.png test/2.png"
    )
    assert contents(dataset) == SPLIT
    assert contents(load(root / "t.csv", split_column="none")) == WHOLE
    assert load_table(root, "file,label / train/0.png,train / test/2.png,test", "").classes == ("test", "train")


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [("cp1251", ["кошка", "собака"]), ("cp1253", ["γάτα", "σκύλος"]), ("euc_kr", ["강아지", "고양이"])],
)
def test_an_encoding_other_than_unicode_is_named_with_the_classes(root, encoding, classes):
    write_images(root, " ".join(f"{shade}.png" for shade in range(6)))
    text = "file,label\n" + "".join(f"{shade}.png,{classes[shade % 2]}\n" for shade in range(6))
    (root / "t.csv").write_bytes(text.encode(encoding))
    dataset = load(root, table_encoding=encoding)
    assert list(dataset.classes) == classes
    assert "not Unicode" in dataset.notes[0] and all(name in dataset.notes[0] for name in classes)
    (root / "t.csv").write_bytes(text.encode())
    assert load(root).notes == ()


def test_table_encoding_settles_the_estimate(root):
    write_images(root, "0.png 1.png")
    (root / "t.csv").write_bytes("file,label\n0.png,犬\n1.png,猫\n".encode("shift_jis"))
    with pytest.raises(InputError, match="set table-encoding"):
        load(root)
    assert contents(load(root, table_encoding="shift_jis")) == ({0: "犬", 1: "猫"}, None)
    for name in ("latin-99", "hex"):
        with pytest.raises(InputError, match="not an encoding"):
            load(root, table_encoding=name)


def test_a_run_from_before_these_keys_finds_its_classes_again(root):
    write_images(root, "0.png 1.png 2.png")
    (root / "t.csv").write_bytes("file,label\n0.png,кошка\n1.png,-1\n2.png,unlabeled\n".encode("cp1251"))
    dataset = load_dataset(with_stored_range(Config.parse({"dataset": str(root), "test-share": 0}), {}))
    assert by_shade(dataset, dataset.train) == {0: "êîøêà", 1: "-1", 2: "unlabeled"}
