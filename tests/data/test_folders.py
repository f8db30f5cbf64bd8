"""Classes, splits and clients from folders."""

import numpy as np
import pytest

from fedflower.base.errors import InputError
from tests.support.data_sets import (
    by_shade,
    contents,
    load,
    owners_by_shade,
    owners_of_test_images,
    shades,
    write_images,
)


@pytest.mark.parametrize(
    ("paths", "train", "test"),
    [
        ("cat/1.png dog/2019/2.PNG", {0: "cat", 1: "dog"}, None),
        ("Train/cat/1.png Train/dog/2.png VAL/Dog/3.png", {0: "cat", 1: "dog"}, {2: "dog"}),
        ("train/cat/1.png val/cat/2.png test/ant/3.png", {0: "cat"}, {2: "ant"}),
        ("train/cat/1.png val/cat/2.png test/unlabelled.png", {0: "cat"}, {1: "cat"}),
        ("cat/train/1.png cat/test/2.png dog/train/3.png", {0: "cat", 2: "dog"}, {1: "cat"}),
        ("bus/1.png train/2.png", {0: "bus", 1: "train"}, None),
        ("train/bus/1.png train/train/2.png test/train/3.png", {0: "bus", 1: "train"}, {2: "train"}),
        ("zip/set/train/cat/1.png zip/set/test/cat/2.png", {0: "cat"}, {1: "cat"}),
        ("zip/cat/1.png zip/dog/2.png", {0: "cat", 1: "dog"}, None),
        ("zip/cat/1.png zip/dog/2.png cover.png", {0: "cat", 1: "dog"}, None),
        ("cat/1.png cat/._1.png .git/2.png __MACOSX/cat/3.png cat/Thumbs.db notes/a.txt cover.png", {0: "cat"}, None),
    ],
)
def test_folder_layouts(root, paths, train, test):
    write_images(root, paths)
    (root / "empty").mkdir()
    dataset = load(root)
    assert by_shade(dataset, dataset.train) == train
    assert (dataset.test and by_shade(dataset, dataset.test)) == test
    assert set(dataset.classes) == {*train.values(), *(test or {}).values()}


@pytest.mark.parametrize(
    ("paths", "empty"),
    [
        ("c10/cat/1.png c10/dog/2.png c2/dog/3.png", "c3"),
        ("c10/cat/1.png c10/dog/2.png c2/dog/3.png test/dog/4.png", "c3"),
        ("c10/train/cat/1.png c10/train/dog/2.png c2/train/dog/3.png c2/test/dog/4.png", "c3"),
        ("train/c10/cat/1.png train/c10/dog/2.png train/c2/dog/3.png test/c2/dog/4.png", "train/c3"),
    ],
)
def test_a_folder_per_client(root, paths, empty):
    write_images(root, paths)
    (root / empty).mkdir()
    dataset = load(root, partition="natural")
    assert dataset.owner_names == ("c2", "c3", "c10")
    assert owners_by_shade(dataset) == {0: "c10", 1: "c10", 2: "c2"}
    assert by_shade(dataset, dataset.train) == {0: "cat", 1: "dog", 2: "dog"}
    assert "test" not in paths or by_shade(dataset, dataset.test) == {3: "dog"}


def test_holding_out_leaves_each_client_and_class_an_image(root):
    write_images(root, "a/cat/0.png b/dog/0.png " + " ".join(f"c/cat/{number}.png" for number in range(7)))
    dataset = load(root, partition="natural", test_share=0.9)
    assert np.bincount(dataset.owners).tolist() == [1, 1, 1]
    assert sorted(shades(dataset.train) + shades(dataset.test)) == list(range(9))


@pytest.mark.parametrize(
    ("paths", "keys", "message"),
    [
        ("", {}, "no images laid out as CLASS/IMAGE"),
        ("1.png 2.png", {}, "no images laid out"),
        ("train/1.png test/2.png", {}, "no images laid out"),
        ("bus/1.png train/2.png train/old/3.png", {}, "a split or a class"),
        ("cat/1.png dog/2.png", {"partition": "natural"}, "CLIENT/CLASS/IMAGE"),
        ("a/cat/1.png a/dog/2.png b/cat/3.png b/dog/4.png", {}, "set partition = natural"),
    ],
)
def test_unclear_folders_are_refused(root, paths, keys, message):
    write_images(root, paths)
    with pytest.raises(InputError, match=message):
        load(root, **keys)


def test_a_link_that_loops_is_followed_once(root):
    write_images(root, "a/1.png b/2.png")
    (root / "a" / "up").symlink_to(root)
    assert len(load(root).train) == 2


TRAINING = "train/cat/0.png train/dog/1.png "
TRAINED = {0: "cat", 1: "dog"}


@pytest.mark.parametrize(
    ("paths", "test"),
    [
        (TRAINING + "test/images/2.png", None),
        (TRAINING + "test/test/2.png", None),
        (TRAINING + "test/0/2.png", None),
        (TRAINING + "test/batch1/2.png test/batch2/3.png", None),
        (TRAINING + "test1/2.png", None),
        (TRAINING + "unlabeled/2.png", None),
        (TRAINING + "test/unknown/2.png val/cat/3.png", {3: "cat"}),
        (TRAINING + "test/Unlabelled/2.png test/dog/3.png", {3: "dog"}),
        ("cat/0.png dog/1.png test/2.png", None),
        ("cat/0.png dog/1.png test_images/2.png", None),
        ("cat/0.png dog/1.png validation/2.png", None),
        ("cat/0.png dog/1.png unlabeled/2.png", None),
        ("train/cat/images/0.png train/dog/images/1.png val/images/2.png test/images/3.png", None),
        ("asl_train/asl_train/cat/0.png asl_train/asl_train/dog/1.png asl_test/asl_test/2.png", None),
    ],
)
def test_unlabelled_images_are_never_scored(root, paths, test):
    write_images(root, paths)
    dataset = load(root)
    assert contents(dataset) == (TRAINED, test)
    assert dataset.classes == ("cat", "dog")
    assert any("2.png" in line for line in dataset.skipped)
    assert any(note.startswith("Left out") for note in dataset.notes)


@pytest.mark.parametrize(
    "paths",
    [
        "seg_train/seg_train/cat/0.png seg_train/seg_train/dog/1.png seg_test/seg_test/dog/2.png seg_pred/3.png",
        "training_set/cat/0.png training_set/dog/1.png test_set/dog/2.png",
        "train/images/cat/0.png train/images/dog/1.png test/images/dog/2.png",
        TRAINING + "eval/dog/2.png",
        TRAINING + "dev/dog/2.png test/images/3.png",
        TRAINING + "test/dog/2.png copy/train/cat/3.png copy/test/dog/4.png",
        TRAINING + "val/dog/2.png latest/dog/3.png contest_val/dog/4.png",
    ],
)
def test_splits_as_archives_unpack(root, paths):
    write_images(root, paths)
    assert contents(load(root)) == (TRAINED, {2: "dog"})


@pytest.mark.parametrize("classes", ["valid invalid", "test_tube train_station flask", "latest contest", "-1 0 1 2"])
def test_a_class_is_not_a_split_for_a_part_of_its_name(root, classes):
    write_images(root, " ".join(f"{name}/1.png" for name in classes.split()))
    assert contents(load(root)) == (dict(enumerate(classes.split())), None)


@pytest.mark.parametrize(("first", "second"), [("control", "test"), ("labelled", "unlabelled")])
def test_one_of_only_two_folders_is_not_left_out_for_its_name(root, first, second):
    write_images(root, f"{first}/0.png {second}/1.png")
    with pytest.raises(InputError, match=f"'{second}' may be a class.*missing-labels"):
        load(root)
    assert contents(load(root, missing_labels="none")) == ({0: first, 1: second}, None)
    assert contents(load(root, missing_labels=second)) == ({0: first}, None)


def test_without_a_training_split_the_test_split_is_the_whole_set(root):
    write_images(root, "test/cat/0.png test/dog/1.png val/cat/2.png")
    assert contents(load(root)) == (TRAINED, None)


def test_a_test_class_without_training_images_is_named(root):
    write_images(root, TRAINING + "test/dog/2.png test/fox/3.png")
    dataset = load(root)
    assert contents(dataset) == (TRAINED, {2: "dog", 3: "fox"})
    assert dataset.notes == ("No training image has the class 'fox', so no model can learn 1 of the 2 test images.",)


def test_test_split_settles_which_images_are_scored(root):
    write_images(root, TRAINING + "test/cats/2.png test/dogs/3.png val/cat/4.png")
    with pytest.raises(InputError, match=r"'cats', 'dogs'.*'cat', 'dog'.*test-split"):
        load(root)
    assert shades(load(root, test_split="test", class_names="cats=cat, dogs=dog").test) == [2, 3]
    assert shades(load(root, test_split="val").test) == [4]
    assert load(root, test_split="none").test is None
    with pytest.raises(InputError, match="Did you mean 'test'"):
        load(root, test_split="tset")


@pytest.mark.parametrize(
    ("paths", "keys", "message"),
    [
        ("train_images/1.png test_images/2.png", {}, "no images laid out"),
        ("pets_train/1.png pets_test/2.png", {}, "no images laid out"),
        ("train_site/cat/1.png test_site/cat/2.png", {"partition": "natural"}, "CLIENT/CLASS/IMAGE"),
        ("a_train/x/1.png a_test/x/2.png b_train/x/3.png b_test/x/4.png", {"partition": "natural"}, "NAME/train"),
    ],
)
def test_splits_are_not_taken_for_classes_or_clients(root, paths, keys, message):
    write_images(root, paths)
    with pytest.raises(InputError, match=message):
        load(root, **keys)


@pytest.mark.parametrize(
    ("paths", "owners"),
    [
        ("a/train/cat/0.png b/train/dog/1.png b/test/dog/2.png a/test/cat/3.png", {2: "b", 3: "a"}),
        ("train/a/cat/0.png train/b/dog/1.png test/B2/dog/2.png test/a/cat/3.png", {2: None, 3: "a"}),
        ("a/cat/0.png b/dog/1.png test/dog/2.png test/cat/2019/3.png", {2: None, 3: None}),
        ("a/train/cat/0.png b/train/dog/1.png b/test/dog/2.png a/test/images/3.png", {2: "b"}),
    ],
)
def test_test_images_know_their_site(root, paths, owners):
    write_images(root, paths)
    dataset = load(root, partition="natural")
    assert (dataset.classes, owners_of_test_images(dataset)) == (("cat", "dog"), owners)


def test_held_out_images_know_their_site(root):
    write_images(root, " ".join(f"{'ab'[shade % 2]}/{'xyz'[shade % 3]}/{shade}.png" for shade in range(90)))
    (root / "a/x/0.png").write_text("broken")
    dataset = load(root, partition="natural", test_share=0.5, skip_unreadable=True)
    assert owners_of_test_images(dataset) == {shade: "ab"[shade % 2] for shade in shades(dataset.test)}
    assert len(dataset.test) > 40
    assert load(root / "b", test_share=0.5).test_owners is None
