"""Keeps a run from being scored on the images that its first weights were trained on."""

from pathlib import Path

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import Dataset, load_dataset, with_stored_range
from fedflower.models.provenance import provenance_of, run_folder_of
from fedflower.runs.reader import load_run
from fedflower.runs.trained_images import is_among, trained_images


def check_test_images(config: Config, dataset: Dataset) -> None:
    folder = run_folder_of(Path(config.init_weights).expanduser().resolve()) if provenance_of(config) else None
    if not (folder and (folder / "config.toml").exists() and dataset.test):
        return
    if (hashes := trained_images(earlier := load_run(folder))) is None:
        return
    test = dataset.test
    if earlier.config.keeps_first_rules and not config.keeps_first_rules:
        # That run knows pictures only as it has cached them.
        cached = with_stored_range(earlier.config, earlier.info)
        alike = {key: getattr(cached, key) for key in ("image_size", "image_fit", "pixel_range")}
        test = load_dataset(config.replace(**alike)).test or test
    keys = ("test-share", "test-split", "group-column", "rules-version")
    before, now = earlier.config.to_dict(), config.to_dict()
    same = " and ".join(f"{key} = {before[key]!r}" for key in keys if before[key] != now[key])
    # Under the same keys, a class that was too small to have both sides may have moved one image.
    if (count := int(is_among(test, hashes).sum())) > (0 if same else len(dataset.classes)):
        remedy = f"Set {same}, as in that run" if same else "Give other test images"
        raise InputError(
            f"init-weights comes from {folder}, which has trained on {count:,} of these {len(test):,} test images or "
            f"on their groups. {remedy}, or start from other weights."
        )
