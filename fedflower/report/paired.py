"""The interval of a difference between two settings that ran with the same seeds."""

import math
import statistics
from collections.abc import Sequence

from fedflower.report.spread import Interval

RISK = 0.05


def paired_interval(differences: Sequence[float], comparisons: int = 1, resolution: float = 0.0) -> Interval:
    """Student's interval of the mean, for two seeds or more. The `comparisons` share the risk, as Bonferroni has it.

    `resolution` is one test image's share of a score. Scores move in such steps, so a few seeds often give the same
    difference by chance. Their deviation then counts as half a step, and not as none.
    """
    from scipy import stats  # late, since every run imports this package and few need it

    mean, deviation = statistics.fmean(differences), statistics.stdev(differences)
    error = (deviation if deviation > 1e-12 else resolution / 2) / math.sqrt(len(differences))
    reach = error * float(stats.t.isf(RISK / comparisons / 2, len(differences) - 1))
    return Interval(mean, mean - reach, mean + reach)
