"""A client's side of an audit. A device tells counts, and keeps the list of its files for its staff."""

import hmac
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedflower.audit.blinding import blinded, tokens_of
from fedflower.audit.copies import copies_among, hashes_of, short_hashes_of
from fedflower.audit.findings import AUDIT_FILE, Examined
from fedflower.audit.labels import distance, doubts
from fedflower.client.causes import log
from fedflower.client.site_images import SiteImages
from fedflower.client.site_rules import staff_folder
from fedflower.client.state import fingerprint_key
from fedflower.data.cache import image_names
from fedflower.ridge.sums import at_unit_length
from fedflower.runs.atomic import write_json


def examine(images: SiteImages) -> dict[str, Any]:
    """The entries are in the order of the training, the validation and the test images."""
    kept = np.concatenate([images.rows, images.validation_rows])
    labels = np.concatenate([images.split.labels[kept], images.test.labels[images.test_rows]])
    suggested, doubt, told = labels, np.zeros(len(labels)), dict[str, Any]()
    if images.given:
        suggested, doubt = doubts(_unswayed_logits(images, kept), labels)
        own = images.told_sums()
        if (apart := distance(own, images.solver.total.without(own))) is not None:
            told["distance"] = round(apart, 2)
    hashes = hashes_of(_pixels(images))
    if not images.worker.has_own_data:  # the server has these images too
        return told | {"labels": labels, "suggested": suggested, "doubt": doubt, "hashes": hashes}

    dataset, classes, places = images.worker.dataset, images.job.classes, np.arange(len(labels))
    names = {split: image_names(dataset, split) for split in ["train"] + ["test"] * bool(dataset.test)}
    files = [names["train"][row] for row in kept] + [names["test"][row] for row in images.test_rows]
    examined = Examined(files, 0 * places, labels, places < len(images.rows), places >= len(kept), suggested, doubt)
    copies = copies_among(hashes)
    suspects = [each.model_dump(exclude={"site"}) for each in examined.suspects([""], classes)]
    file = staff_folder(images.visit.node_config, images.job.run_id) / AUDIT_FILE
    write_json(file, {"duplicates": examined.duplicates(copies), "suspect_labels": suspects}, indent=2)
    log(f"The audit's list of this device's files is in {file}")
    return told | examined.counts(0, len(classes), copies) | {"leaked": examined.leaked(copies)}


def tokens(images: SiteImages) -> dict[str, Any]:
    return {"tokens": tokens_of(short_hashes_of(_pixels(images)), _secret(images))}


def blind(images: SiteImages) -> dict[str, Any]:
    secret, own = _secret(images), str(images.visit.client)
    return {client: blinded(theirs, secret) for client, theirs in images.given.items() if client != own}


def _unswayed_logits(images: SiteImages, kept: np.ndarray) -> np.ndarray:
    """Each image's logits under a head that saw neither it nor its group."""
    solver, (penalty, scale) = images.solver, images.given["calibration"]
    features = np.concatenate([images.features(kept), images.features(images.test_rows, images.test)])
    rows = at_unit_length(features)[0]
    outputs, at = rows @ solver.head(penalty), np.flatnonzero(np.isin(kept, images.told_rows))
    if len(at):
        labels, groups = images.split.labels[kept[at]], images.split.groups_or_pictures[kept[at]]
        outputs[at] = next(solver.left_out(rows[at], labels, np.ones(len(at)), groups, [penalty]))[0]
    return scale * outputs


def _pixels(images: SiteImages) -> Iterator[np.ndarray]:
    yield from (images.split.images[row] for row in (*images.rows, *images.validation_rows))
    yield from (images.test.images[row] for row in images.test_rows)


def _secret(images: SiteImages) -> bytes:
    """The same for both questions of a survey, and another for each client and each survey."""
    purpose = f"blinding {images.job.run_id} {images.visit.client}"
    return hmac.digest(fingerprint_key(images.visit.node_config), purpose.encode(), "sha256")
