"""`fedflower audit`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedflower.audit.copies import copies_among, hashes_of
from fedflower.audit.labels import distance
from fedflower.base.errors import InputError
from fedflower.ridge.sums import Sums
from tests.support.real_flower import fedflower
from tests.support.recommending import FROZEN, audit, device_configs, write_sites

SITES = {"north": {0: 40, 1: 40, 4: 40}, "south": {0: 40, 1: 40, 4: 6}, "<b>west": {0: 40, 4: 40}}


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory):
    """Two labels are wrong at north, which also has a picture twice and shares three with south."""
    write_sites(folder := tmp_path_factory.mktemp("sites"), SITES)
    zeros, ones = (sorted((folder / "north" / f"digit-{label}").iterdir()) for label in (0, 1))
    wrong = [file.rename(file.parents[1] / "digit-4" / file.name) for file in zeros[:2]]
    copies = [[str(ones[0]), shutil.copy(ones[0], str(ones[0].with_name("twice.png")))]]
    copies += [[str(file), shutil.copy(file, str(folder / "south" / "digit-1"))] for file in ones[1:4]]
    return folder, set(map(str, wrong)), sorted(map(sorted, copies))


def test_it_names_wrong_labels_copies_and_the_sites_that_share_them(spoilt, tmp_path):
    folder, wrong, copies = spoilt
    done = fedflower("audit", "--set", f"dataset={folder}", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    found, page = json.loads((tmp_path / "audit.json").read_text()), (tmp_path / "report.html").read_text()
    assert {(each["file"], each["label"], each["suggested"]) for each in found["suspect_labels"][:2]} == {
        (file, "digit-4", "digit-0") for file in wrong
    }
    assert sorted(map(sorted, found["duplicates"])) == copies
    assert found["shared_pictures"] == [{"sites": ["north", "south"], "pictures": 3}]
    north = next(site for site in found["sites"] if site["name"] == "north")
    assert (north["images"], north["copies"]) == ({"digit-0": 38, "digit-1": 41, "digit-4": 42}, 1)
    assert "north and south (3)" in done.stdout and "under 5 test images at" in done.stdout
    assert page.count("data:image/jpeg") >= 10 and "<b>west" not in page and "&lt;b&gt;west" in page


def test_a_device_tells_the_same_counts_and_keeps_its_list(spoilt, tmp_path):
    folder, wrong, copies = spoilt
    here = audit(tmp_path / "here", FROZEN | {"dataset": str(folder)})
    there = audit(tmp_path / "there", FROZEN, {"devices": device_configs(folder, sorted(SITES))})
    assert [site.model_dump(exclude={"distance"}) for site in there.sites] == [
        site.model_dump(exclude={"distance"}) for site in here.sites
    ]
    assert there.shared_pictures == here.shared_pictures and not (there.duplicates or there.suspect_labels)
    assert "scan-" not in "".join(file.read_text() for file in (tmp_path / "there").iterdir())
    (own,) = (json.loads(file.read_text()) for file in Path(f"{folder}-state/north").rglob("audit.json"))
    assert {each["file"] for each in own["suspect_labels"][:2]} == wrong
    assert list(map(sorted, own["duplicates"])) == [each for each in copies if "twice" in each[1]]


def test_images_without_owners_are_one_site(spoilt, tmp_path):
    (site,) = audit(tmp_path, {"dataset": str(spoilt[0] / "north")}).sites
    assert (sum(site.images.values()), site.copies, site.distance) == (121, 1, None)


def test_it_replaces_no_other_result(tmp_path):
    (tmp_path / "question.json").write_text("{}")
    with pytest.raises(InputError, match="something else than an audit"):
        audit(tmp_path, {})


def test_resized_and_recompressed_copies_are_found(tmp_path):
    rng, images = np.random.default_rng(0), []
    for number in range(30):
        picture = Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8)).resize((200, 200))
        picture.resize((side := int(rng.integers(70, 400)), side)).save(tmp_path / "copy.jpg", quality=40)
        pair = picture, Image.open(tmp_path / "copy.jpg")
        images += [np.asarray(each.resize((224, 224))) for each in pair[: 2 if number < 20 else 1]]
    assert [each.tolist() for each in copies_among(hashes_of(images))] == [[at, at + 1] for at in range(0, 40, 2)]


def test_the_distance_sees_another_look_but_neither_size_nor_mix_of_classes():
    rng = np.random.default_rng(0)
    centres, look = rng.normal(size=(3, 200)), rng.normal(size=200)

    def sums(counts, shift=0):
        labels = np.repeat(np.arange(3), counts)
        return Sums.of(centres[labels] + shift + rng.normal(size=(len(labels), 200)), labels, np.ones(3))

    others = sums([100, 100, 100])
    assert distance(sums([4, 0, 30]), others) < 0.03
    # The look doubles the squared length of each class's centre, so the cosine between centres is 1 / sqrt(2).
    assert distance(sums([50, 50, 50], look), others) == pytest.approx(1 - 0.5**0.5, abs=0.05)
