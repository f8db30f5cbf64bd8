"""audit.json. A device writes one for its own files, and only the counts in it reach the server."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from pydantic import BaseModel

AUDIT_FILE = "audit.json"
NO_SITE = -1
FEWEST_TO_SCORE = 5
"""With fewer test images, a single one moves a class's recall by over 20 points."""
LIKELY = 0.8
"""From this doubt on, a label counts as likely to be wrong."""


class Suspect(BaseModel):
    file: str
    site: str
    label: str
    suggested: str
    doubt: float
    """One less the odds of the label against the suggested class."""


class SiteAudit(BaseModel):
    name: str
    images: dict[str, int]
    """By class, as are the next two."""
    training_images: dict[str, int]
    test_images: dict[str, int]
    copies: int
    """The images that repeat another of this site's."""
    likely_mislabelled: int | None
    distance: float | None

    @property
    def too_small_to_score(self) -> list[str]:
        """There are none where the site is scored on images that belong to no site."""
        if not any(self.test_images.values()):
            return []
        return [name for name, count in self.images.items() if count and self.test_images[name] < FEWEST_TO_SCORE]


class SharedPictures(BaseModel):
    sites: tuple[str, str]
    pictures: int


class Audit(BaseModel):
    model: str
    """Whose features checked the labels. It is empty where none were checked."""
    classes: tuple[str, ...]
    sites: list[SiteAudit]
    shared_pictures: list[SharedPictures] = []
    on_devices: bool = False
    agreement: float | None = None
    """The share of the labels that a head confirms which never saw that image."""
    leaked_test_images: int = 0
    """They repeat a picture that is trained on."""
    duplicates: list[list[str]] = []
    suspect_labels: list[Suspect] = []


@dataclass(frozen=True)
class Examined:
    """An entry for each image. Without a check of the labels, `suggested` is the label."""

    files: Sequence[str]
    sites: np.ndarray
    labels: np.ndarray
    is_training: np.ndarray
    is_test: np.ndarray
    suggested: np.ndarray
    doubt: np.ndarray

    def counts(self, site: int, classes: int, copies: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """All that leaves a device of this."""
        own = self.sites == site
        kinds = {"images": own, "training_images": own & self.is_training, "test_images": own & self.is_test}
        totals = {
            "copies": sum(max(0, own[each].sum() - 1) for each in copies),
            "likely_mislabelled": (self.doubt[own] >= LIKELY).sum(),
            "confirmed": (self.suggested == self.labels)[own].sum(),
        }
        by_class = {kind: np.bincount(self.labels[mask], minlength=classes) for kind, mask in kinds.items()}
        return by_class | {name: np.array([total]) for name, total in totals.items()}

    def leaked(self, copies: Sequence[np.ndarray]) -> int:
        return sum(int(self.is_test[each].sum()) for each in copies if self.is_training[each].any())

    def shared(self, names: Sequence[str], copies: Sequence[np.ndarray]) -> list[SharedPictures]:
        holders = (sorted(set(self.sites[each].tolist()) - {NO_SITE}) for each in copies)
        pairs = Counter(pair for sites in holders for pair in combinations(sites, 2))
        return [SharedPictures(sites=(names[a], names[b]), pictures=count) for (a, b), count in pairs.most_common()]

    def duplicates(self, copies: Sequence[np.ndarray]) -> list[list[str]]:
        """A file that was dealt to several clients is no copy of itself."""
        distinct = (list(dict.fromkeys(self.files[at] for at in each)) for each in copies)
        return [files for files in distinct if len(files) > 1]

    def suspects(self, names: Sequence[str], classes: Sequence[str]) -> list[Suspect]:
        once = np.sort(np.unique(np.array(self.files, dtype=object), return_index=True)[1])
        order = once[np.argsort(-self.doubt[once], kind="stable")]
        return [
            Suspect(
                file=self.files[at],
                site="" if self.sites[at] == NO_SITE else names[self.sites[at]],
                label=classes[self.labels[at]],
                suggested=classes[self.suggested[at]],
                doubt=self.doubt[at],
            )
            for at in order[(self.suggested != self.labels)[order]]
        ]
