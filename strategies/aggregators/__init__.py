"""Aggregators: how several models become one."""

from .base import Aggregator, Mean
from .clipped import CentredClipping
from .coordinatewise import Median, TrimmedMean
from .krum import Krum

__all__ = ["AGGREGATORS", "Aggregator", "CentredClipping", "Krum", "Mean", "Median", "TrimmedMean"]

AGGREGATORS: dict[str, type[Aggregator]] = {
    kind.name: kind for kind in (Mean, Median, TrimmedMean, Krum, CentredClipping)
}
