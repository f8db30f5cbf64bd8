"""No image is scored that was trained on, and none changes sides."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import Split, image_file
from fedflower.data.holding_out import draws, held_out, hold_out
from tests.support.data_sets import load, write_parquet
from tests.support.noise import noise, numbers, save_noise

LABELS = np.repeat([0, 1, 2, 3], [200, 40, 2, 1])
HASHES = np.random.default_rng(0).integers(0, 2**64, len(LABELS), dtype=np.uint64)


def sides(source, **keys):
    """The numbers of the pictures in training, validation and test."""
    dataset = load(source, test_share=0.2, **keys)
    everything = [np.arange(len(dataset.train))]
    (train,), (validation,) = hold_out(Config.parse({"validation-share": 0.2}), dataset.train, everything)
    return set(numbers(dataset.train, train)), set(numbers(dataset.train, validation)), set(numbers(dataset.test))


def assert_apart(found, group_of=lambda number: number):
    train, validation, test = ({group_of(number) for number in side} for side in found)
    assert train and validation and test
    assert not (train & validation or train & test or validation & test)


def write_lesions(root, header, cells):
    for number in range(168):
        save_noise(root / f"{number}.png", number, like=number // 7)
    rows = (f"{number}.png,{'ab'[number // 7 % 2]},{cells(number // 7, number)}\n" for number in range(168))
    (root / "labels.csv").write_text(f"file,{header}\n{''.join(rows)}")


@pytest.mark.parametrize(
    ("header", "cells", "keys"),
    [
        ("label,lesion_id", lambda group, _: f"HAM_{group}", {}),
        ("dx,PatientID", lambda group, row: f"{group:03}" if row % 2 else f"{group}.0", {}),
        ("label,Video", lambda group, _: f"clip{group}.mp4", {}),
        ("label,StudyInstanceUID", lambda group, _: f"1.2.840.{group}", {}),
        ("label,lesion_id,subject", lambda group, row: f"{row % 2},s{group}", {}),
        ("label,patient_id,lesion_id", lambda group, _: f"{f'p{group}' if group % 3 else 'unknown'},l{group}", {}),
        ("label,herd", lambda group, _: group, {"group_column": "Herd"}),
    ],
)
def test_a_group_stays_on_one_side(root, header, cells, keys):
    write_lesions(root, header, cells)
    found = sides(root, **keys)
    assert_apart(found, lambda number: number // 7)
    assert sum(map(len, found)) == 168


def test_groups_in_parquet_and_in_folders(root):
    write_parquet(root / "p" / "set.parquet", range(168), label=[0, 1] * 84, patient=[n // 7 for n in range(168)])
    assert_apart(sides(root / "p"), lambda number: number // 256 // 7)
    for number in range(168):
        save_noise(root / "f" / "ab"[number % 2] / f"Patient_{number // 7}" / f"{number}.png", number)
    assert_apart(sides(root / "f"), lambda number: number // 7)
    assert load(root / "f").classes == ("a", "b")


def test_a_column_that_may_be_no_group_is_refused_until_the_key_says(root):
    write_lesions(root, "label,lesion", lambda _, row: ["yes", "no"][row % 2])
    with pytest.raises(InputError, match=r"'lesion' holds only 'no', 'yes'.*group-column"):
        load(root)
    assert "groups" not in load(root, group_column="none").reading.taken


def test_a_given_test_split_loses_the_patients_that_are_trained_on(root):
    write_lesions(root, "label,patient,split", lambda group, row: f"{group},{'test' if row >= 137 else 'train'}")
    dataset = load(root)
    assert sorted(numbers(dataset.test)) == list(range(140, 168))
    assert dataset.reading.left_out == {"in a group that has training images": 3}
    assert len(load(root, group_column="none").test) == 31
    write_lesions(root, "label,patient,split", lambda group, row: f"{group},{'train' if row % 7 else 'test'}")
    with pytest.raises(InputError, match=r"Every test image is in a group.*test-split = none.*group-column = none"):
        load(root)


@pytest.mark.parametrize(
    ("copy", "keys"),
    [
        ("a/{label}/IMG_{number} (1).png", {}),
        ("a/{label}/{number}.bmp", {}),
        ("a/{other}/{number}.tif", {}),
        ("b/{label}/{number}.png", {"partition": "natural"}),
    ],
)
def test_identical_pictures_stay_on_one_side(root, copy, keys):
    for number in range(100):
        label, other = ("xy", "yx")[number % 2]
        for path in (f"a/{label}/IMG_{number}.png", copy.format(label=label, other=other, number=number)):
            save_noise(root / path, number)
    assert_apart(sides(root, **keys))
    assert load(root, test_share=0.2, **keys).skipped == ()


def test_a_jpeg_is_the_same_picture_with_other_metadata_and_as_a_png(root):
    for number in range(100):
        folder = root / "xy"[number % 2]
        save_noise(folder / f"{number}.jpg", number)
        save_noise(folder / f"{number}-tagged.jpg", number, comment="Holiday")
        Image.open(folder / f"{number}.jpg").save(folder / f"{number}.png")
    dataset = load(root, test_share=0.2)
    (rows,), (held,) = hold_out(Config.parse({"validation-share": 0.2}), dataset.train, [np.arange(len(dataset.train))])
    images = dataset.train.images[rows], dataset.train.images[held], dataset.test.images
    assert_apart([{image.tobytes() for image in side} for side in images])


@pytest.mark.parametrize("name", ["test/x/0.png", "test/y/other.bmp", "val/x/copy of 0.tif"])
def test_copies_in_a_given_test_folder_are_listed_and_not_scored(root, name):
    for number, path in enumerate(["train/x/0.png", "train/y/1.png", f"{name.partition('/')[0]}/y/2.png"]):
        save_noise(root / path, number)
    save_noise(root / name, 0)
    dataset = load(root)
    assert (numbers(dataset.test), dataset.test.labels.tolist()) == ([2], [1])
    assert dataset.skipped == (f"{root / name}: a copy of a training image",)


def test_the_split_is_the_same_at_every_size_and_fit_and_over_many_blocks(root, monkeypatch):
    for number in range(120):  # each a class of its own shade, which tells the picture at any size
        shade = np.full((80, 120, 3), 2 * number, dtype=np.uint8) + noise(number, shape=(80, 120)) // 128
        (root / "xy"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(shade).save(root / "xy"[number % 2] / f"{number}.jpg", quality=95)
    monkeypatch.setattr(image_file, "_BYTES_PER_MOVE", 7 * 3 * 8 * 8)
    small, large = (
        load(root, test_share=0.3, image_size=size, image_fit=fit) for size, fit in ((8, "crop"), (80, "pad"))
    )
    for one, other in ((small.train, large.train), (small.test, large.test)):
        assert one.labels.tolist() == other.labels.tolist()
        np.testing.assert_allclose(one.images[:, 4, 4, 0].astype(int), other.images[:, 40, 40, 0], atol=1)


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.booleans())
def test_no_photo_changes_sides_as_a_set_grows_shrinks_and_is_renamed(seed, has_groups):
    rng, side_of = np.random.default_rng(seed), {}
    pool = rng.permutation(900)[:600]

    def group_of(number):
        return number // 3 if has_groups and number % 5 else 1000 + number

    for count in (400, 600, 450):
        with tempfile.TemporaryDirectory() as name:
            chosen = rng.choice(pool, count, replace=False)
            files = rng.permutation(np.concatenate([chosen, rng.choice(chosen, 60)])).tolist()
            rows = ["file,label,patient_id"]
            for at, number in enumerate(files):
                save_noise(Path(name, f"{at}.png"), number)
                rows.append(f"{at}.png,{'xy'[number % 2]},{group_of(number) if group_of(number) < 1000 else ''}")
            Path(name, "labels.csv").write_text("\n".join(rows))
            found = sides(name)
        assert_apart(found)
        assert_apart(found, group_of)
        assert set().union(*found) == set(files)
        for side, members in enumerate(found):
            assert all(side_of.setdefault(number, side) == side for number in members)


def test_a_folder_keeps_its_sides_when_photos_are_added_renamed_or_gathered_from_sites(root):
    for number in range(230):
        save_noise(root / "all" / "ab"[number % 2] / "xyz"[number % 3 % 2] / f"{number}.png", number)
    shutil.copytree(root / "all" / "a", root / "device")
    for number, file in enumerate(sorted(root.glob("device/*/*"))):
        file.rename(file.with_name(f"new {-number}.png")) if number % 9 else file.unlink()
    for part, whole in zip(sides(root / "device"), sides(root / "all", partition="natural"), strict=True):
        assert part < whole


def test_the_draws_are_splitmix64_and_uniform():
    # The generator's first output from the seed 0 is the mix of its increment.
    assert draws(np.array([0x9E3779B97F4A7C15], dtype=np.uint64), "")[0] == (0xE220A8397B1DCDAF >> 11) / 2**53
    groups = np.arange(100_000, dtype=np.uint64)
    test, validation = (draws(groups, purpose) < 0.2 for purpose in ("test", "validation"))
    assert (test.mean(), validation[~test].mean()) == pytest.approx((0.2, 0.2), abs=0.005)


@given(st.integers(0, 10**6), st.sampled_from([0.1, 0.2, 0.9]))
def test_each_class_is_on_both_sides_unless_it_is_too_small(seed, share):
    labels = np.repeat(np.arange(5), [1, 2, 6, 9, 30])
    groups = np.random.default_rng(seed).integers(0, 2**64, len(labels), dtype=np.uint64)
    is_held = held_out(groups, labels, None, share, "test")
    assert set(labels[~is_held]) == set(range(5))
    assert {2, 3, 4} <= set(labels[is_held])


@given(
    st.lists(st.lists(st.integers(0, len(LABELS) - 1), max_size=80), min_size=1, max_size=5),
    st.integers(0, 9),
    st.sampled_from([None, "hashes"]),
)
def test_no_client_trains_on_a_validation_image_and_none_is_lost(dealt, seed, groups):
    rows = [np.array(each, dtype=int) for each in [[0, 1], *dealt]]
    split = Split(LABELS, LABELS, HASHES, groups and HASHES)
    training, validation = hold_out(Config.parse({"validation-share": 0.2, "seed": seed}), split, rows)
    withheld = np.concatenate(validation).tolist()
    assert len(withheld) == len(set(withheld))
    for own, trained, scored in zip(rows, training, validation, strict=True):
        assert trained.tolist() == [row for row in own if row not in withheld]
        assert set(scored) <= set(own)


def test_in_a_fixed_set_each_class_and_each_client_gives_its_exact_share():
    rows = [np.arange(start, len(LABELS), 2) for start in (0, 1)]
    _, validation = hold_out(Config.parse({"validation-share": 0.1}), Split(LABELS, LABELS), rows)
    assert np.bincount(LABELS[np.concatenate(validation)], minlength=4).tolist() == [20, 4, 1, 0]
    assert [np.bincount(LABELS[own])[:2].tolist() for own in validation] == [[10, 2], [10, 2]]
