"""The server's side of an audit."""

from itertools import combinations
from typing import Any

import numpy as np

from fedflower.audit.blinding import count_shared
from fedflower.audit.copies import copies_among
from fedflower.audit.findings import NO_SITE, Audit, Examined, SharedPictures, SiteAudit
from fedflower.data.cache import image_names
from fedflower.data.dataset import NO_OWNER
from fedflower.protocol.ridge import CALIBRATION, GIVEN
from fedflower.protocol.survey import BLIND, EXAMINE, TOKENS
from fedflower.ridge.solving import least_loss
from fedflower.server.survey.asking import Sites
from fedflower.strategies import Model

PIXELS = "the pixels"


def audit(sites: Sites) -> Audit:
    config, classes = sites.experiment.config, sites.experiment.classes
    # Sums of thumbnails would show too much of a device's pictures.
    given = _calibrated_sums(sites) if config.fits_ridge or sites.dataset else {}
    if sites.dataset:
        shared, count = sites.own_test_rows(NO_OWNER), len(sites.clients)
        sites.test_rows = lambda client: np.concatenate([sites.own_test_rows(client), shared[client::count]])
    answers = dict(sites.ask(EXAMINE, {GIVEN: given}))
    details = _from_all_images(sites, answers) if sites.dataset else _from_counts(sites, answers)

    def site(client: int, told: dict[str, Any]) -> SiteAudit:
        by_class = {
            kind: dict(zip(classes, told[kind].tolist(), strict=True))
            for kind in ("images", "training_images", "test_images")
        }
        return SiteAudit(
            name=sites.names[client],
            copies=int(told["copies"][0]),
            likely_mislabelled=int(told["likely_mislabelled"][0]) if given else None,
            distance=told.get("distance"),
            **by_class,
        )

    confirmed, images = (sum(int(told[name].sum()) for told in answers.values()) for name in ("confirmed", "images"))
    return Audit(
        model=(config.model if config.fits_ridge else PIXELS) if given else "",
        classes=classes,
        sites=[site(client, told) for client, told in answers.items()],
        agreement=confirmed / images if given else None,
        **details,
    )


def _calibrated_sums(sites: Sites) -> Model:
    """It is empty where no site has told sums."""
    sums = sites.sums(is_balanced=False)
    if not sums["targets"].any():
        return {}
    return sums | {"calibration": np.array(least_loss(sites.total(CALIBRATION, sums)["losses"]))}


def _from_all_images(sites: Sites, answers: dict[int, dict[str, Any]]) -> dict[str, Any]:
    """Lists the files, and adds to each answer the counts that a device would have told."""
    dataset, inputs, classes = sites.dataset, sites.experiment.inputs, sites.experiment.classes
    assert dataset is not None
    train_names, test_names = image_names(dataset, "train"), image_names(dataset, "test")
    files, owners, is_training, is_test = [], [], [], []
    for client in sites.clients:
        rows, tested = inputs.rows[client], sites.test_rows(client)
        kept = [*rows, *(inputs.validation[client] if inputs.validation else ())]
        files += [train_names[row] for row in kept] + [test_names[row] for row in tested]
        own = len(kept) + len(sites.own_test_rows(client))
        places = np.arange(len(kept) + len(tested))
        owners.append(np.where(places < own, client, NO_SITE))
        is_training.append(places < len(rows))
        is_test.append(places >= len(kept))
    told = {
        name: np.concatenate([each[name] for each in answers.values()]) for name in ("labels", "suggested", "doubt")
    }
    masks = {"is_training": np.concatenate(is_training), "is_test": np.concatenate(is_test)}
    examined = Examined(files, np.concatenate(owners), **masks, **told)
    copies = copies_among(np.concatenate([each["hashes"] for each in answers.values()]))
    for client, answer in answers.items():
        answer |= examined.counts(client, len(classes), copies)
    return {
        "shared_pictures": examined.shared(sites.names, copies),
        "leaked_test_images": examined.leaked(copies),
        "duplicates": examined.duplicates(copies),
        "suspect_labels": examined.suspects(sites.names, classes),
    }


def _from_counts(sites: Sites, answers: dict[int, dict[str, Any]]) -> dict[str, Any]:
    shared = []
    if len(sites.clients) > 1:
        tokens = {str(client): told["tokens"] for client, told in sites.ask(TOKENS, {})}
        twice = dict(sites.ask(BLIND, {GIVEN: tokens}))
        for a, b in combinations(sites.clients, 2):
            if count := count_shared(twice[a][str(b)], twice[b][str(a)]):
                shared.append(SharedPictures(sites=(sites.names[a], sites.names[b]), pictures=count))
    return {
        "on_devices": True,
        "shared_pictures": sorted(shared, key=lambda each: -each.pictures),
        "leaked_test_images": int(sum(told["leaked"] for told in answers.values())),
    }
