"""The table with a row for each site, and the one word that follows from it."""

import statistics
from collections.abc import Sequence
from typing import Literal

from fedflower.protocol.survey import SiteComparison
from fedflower.report.recommendation import SiteGain
from fedflower.studies.recommend.intervals import gain_interval

Pays = Literal["yes", "no", "unclear"]
BySeed = Sequence[Sequence[SiteComparison]]
WORTH_IT = 0.02
"""A gain that is surely below this does not pay for a fleet."""


def site_rows(by_seed: BySeed) -> list[SiteGain]:
    """Each score is a mean over the seeds."""
    return [_row(seeds[0].name, [[each] for each in seeds]) for seeds in zip(*by_seed, strict=True)]


def mean_row(by_seed: BySeed) -> SiteGain:
    """Each site counts once."""
    return _row("Mean of the sites", by_seed)


def pays(rows: Sequence[SiteGain], mean: SiteGain) -> Pays:
    """One site's large gain makes no yes where most sites lose."""
    if mean.gain_interval is None:
        return "unclear"
    gains = [round(row.gain, 9) for row in rows if row.gain is not None]
    if mean.gain_interval[0] > 0 and sum(gain > 0 for gain in gains) >= sum(gain < 0 for gain in gains):
        return "yes"
    return "no" if mean.gain_interval[1] < WORTH_IT and not any(row.clearly_gains for row in rows) else "unclear"


def _row(name: str, by_seed: BySeed) -> SiteGain:
    by_seed = [[site for site in sites if site.test_images] for sites in by_seed]
    if not (sites := by_seed[0]):
        return SiteGain(site=name)

    def means(field: str) -> list[float]:
        """One for each seed that has this score at every site."""
        values = ([getattr(site, field) for site in sites] for sites in by_seed)
        return [statistics.fmean(each) for each in values if each and None not in each]

    alone, federated, unseen = means("alone"), means("federated"), means("unseen")
    gains = [together - apart for together, apart in zip(federated, alone, strict=True)]
    # Sites that are scored on the same images add no evidence to each other.
    own, shared = ([site for site in sites if site.has_own is kind] for kind in (True, False))
    spread = sum(1 / site.effective_images for site in own) + sum(
        len(shared) / site.effective_images for site in shared
    )
    by_seeds = statistics.variance(gains) / len(gains) if len(gains) > 1 else 0.0
    gain, disagreement = statistics.fmean(gains), statistics.fmean(means("disagreement"))
    return SiteGain(
        site=name,
        test_images=sum(site.test_images for site in own) + max((site.test_images for site in shared), default=0),
        has_own_test_images=not shared,
        alone=statistics.fmean(alone),
        federated=statistics.fmean(federated),
        unseen=statistics.fmean(unseen) if unseen else None,
        gain=gain,
        gain_interval=gain_interval(gain, disagreement, len(sites) ** 2 / spread, by_seeds),
    )
