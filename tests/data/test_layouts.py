"""Folders as people really have them, read with no key."""

import pytest

from fedflower.base.errors import InputError
from fedflower.data.class_names import class_key, refuse_near_misses
from tests.support.data_sets import by_shade, contents, load, load_unaided, owners_by_shade, write_images

COMPANION = "a mask or another companion of a picture"


def at_two_sites(north, south):
    return f"{north}/cat/0.png {north}/dog/1.png {south}/cat/2.png {south}/dog/3.png"


@pytest.mark.parametrize(
    ("north", "south"),
    [
        ("north/images", "south/images"),
        ("north/Photos", "south"),
        ("north/data/train", "south/train/images"),
        ("north/xray", "south/xray"),
        ("north/north", "south/raw_images_2024"),
        ("export/images/north", "export/images/south"),
    ],
)
def test_folders_between_a_site_and_its_classes_are_looked_through(root, north, south):
    write_images(root, at_two_sites(north, south))
    dataset = load_unaided(root)
    assert by_shade(dataset, dataset.train) == {0: "cat", 1: "dog", 2: "cat", 3: "dog"}
    assert owners_by_shade(dataset) == {0: "north", 1: "north", 2: "south", 3: "south"}
    assert dataset.owner_names == ("north", "south")


def test_a_site_may_be_called_photos(root):
    write_images(root, at_two_sites("photos", "sketches"))
    assert load_unaided(root).owner_names == ("photos", "sketches")


@pytest.mark.parametrize(
    "paths",
    [
        at_two_sites("north/upload", "south/dump"),
        " ".join(at_two_sites(f"north/{year}", f"south/{year}") for year in (2023, 2024)),
    ],
)
def test_classes_that_may_lie_deeper_are_refused(root, paths):
    write_images(root, paths)
    with pytest.raises(InputError, match=r"or 'cat' and 'dog'.*Set partition"):
        load_unaided(root)


@pytest.mark.parametrize("spelling", ["no_tumor", "no-tumor", "notumor", "NoTumor", "no.tumor"])
def test_spellings_that_differ_in_separators_are_one_class(root, spelling):
    write_images(root, f"a/glioma/0.png a/x/1.png a/x/2.png b/glioma/3.png b/{spelling}/4.png")
    (root / "a" / "x").rename(root / "a" / "No Tumor")
    dataset = load_unaided(root)
    assert dataset.classes == ("glioma", "No Tumor")
    assert [shade for shade, name in by_shade(dataset, dataset.train).items() if name == "No Tumor"] == [1, 2, 4]


@pytest.mark.parametrize(
    "pair",
    [
        ("1", "-1"),
        ("1.5", "15"),
        ("1-10", "11-0"),
        ("A", "a"),
        ("A", "A-"),
        ("t_1", "t_-1"),
        ("a_", "a"),
        ("1.5", "1-5"),
    ],
)
def test_a_sign_or_a_point_is_no_separator(pair):
    assert class_key(pair[0]) != class_key(pair[1])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("glioma", "gliomas"),
        ("meningioma", "menigioma"),
        ("no_tumor", "no_tumour"),
        ("glioma", "glioma_tumor"),
        ("pêche", "peche"),
        ("fly", "flies"),
    ],
)
@pytest.mark.parametrize("shared", ["", "a/ant/2.png b/ant/3.png", "a/ant/2.png b/ant/3.png a/bee/4.png b/bee/5.png"])
def test_near_misses_between_sites_are_refused_until_the_key_says(root, one, other, shared):
    write_images(root, f"a/{one}/0.png b/{other}/1.png {shared}")
    with pytest.raises(InputError, match=r"may be one class.*class-names"):
        load_unaided(root)
    same = load(root, partition="natural", class_names=f"{other}={one}")
    assert [by_shade(same, same.train)[shade] for shade in (0, 1)] == [one, one]
    apart = load(root, partition="natural", class_names="distinct")
    assert [by_shade(apart, apart.train)[shade] for shade in (0, 1)] == [one, other]


def test_a_near_miss_between_splits_is_refused_too(root):
    write_images(root, "train/cat/0.png train/glioma/1.png test/cat/2.png test/gliomas/3.png")
    with pytest.raises(InputError, match="'glioma' and 'gliomas' may be one class"):
        load_unaided(root)


@pytest.mark.parametrize(
    "pair",
    [
        "class_a,class_b",
        "grade1,grade2",
        "stage_ii,stage_iii",
        "horse,house",
        "tumor,no_tumor",
        "cat,car",
        "male,female",
        "normal,abnormal",
        "A+,A-",
        "melanoma,nonmelanoma",
    ],
)
def test_names_that_plainly_differ_pass(pair):
    assert refuse_near_misses(zip(pair.split(","), "ab", strict=True)) is None


def test_names_differ_where_one_site_has_both():
    assert refuse_near_misses([("glass", "a"), ("glasses", "a"), ("glasses", "b")]) is None


@pytest.mark.parametrize(
    "paths",
    [
        "cat/images/0.png dog/images/1.png cat/masks/0.png dog/masks/1.png",
        "cat/Image/0.png dog/Image/1.png cat/Ground_Truth/a.png dog/lung_masks/b.png",
        "images/cat/0.png images/dog/1.png masks/cat/0.png masks/dog/1.png",
        "cat/0.png dog/1.png cat/masks/0.png dog/thumbnails/1.png",
        "cat/case(0).png dog/case(1).png cat/case(0)_mask.png cat/case(0)_mask_1.png",
        "cat/ISIC_0.png dog/image_1.png cat/ISIC_0_segmentation.png dog/mask_1.png",
        "train/cat/0.png train/dog/1.png train_masks/cat/0.png train_masks/dog/1.png",
        "cat/0.png dog/1.png masks/0.png masks/1.png",
    ],
)
def test_companions_of_a_picture_are_no_samples(root, paths):
    write_images(root, paths)
    dataset = load_unaided(root)
    assert contents(dataset) == ({0: "cat", 1: "dog"}, None)
    assert dataset.reading.left_out == {COMPANION: 2}


def test_sites_with_masks(root):
    write_images(root, at_two_sites("north/images", "south/images") + " north/masks/cat/0.png")
    assert load_unaided(root).owner_names == ("north", "south")


@pytest.mark.parametrize(
    "paths",
    [
        "mask/1.png no_mask/1.png",
        "with_mask/1.png without_mask/1.png",
        "masks/1.png gloves/1.png gowns/1.png",
        "masks/a.png gloves/b.png",
        "worn/1_mask.png bare/1.png",
    ],
)
def test_a_mask_can_be_a_class(root, paths):
    write_images(root, paths)
    assert contents(load_unaided(root))[0] == dict(enumerate(path.partition("/")[0] for path in paths.split()))


def test_masks_that_may_be_a_class_are_refused_until_the_key_says(root):
    write_images(root, "a/ct/0.png b/ct/1.png a/masks/0.png b/masks/1.png")
    with pytest.raises(InputError, match="missing-labels = masks"):
        load_unaided(root)
    assert contents(load_unaided(root, missing_labels="masks", partition="iid"))[0] == {0: "a", 1: "b"}
    assert load_unaided(root, missing_labels="none").classes == ("ct", "masks")
