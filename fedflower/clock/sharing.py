"""When transfers end, if those that overlap share each link with max-min fairness."""

import numpy as np

_MOST_EXACT = 2000
_COARSE_STEP = 0.03


def finishing_times(
    senders: np.ndarray, receivers: np.ndarray, sizes: np.ndarray, starts: np.ndarray, up: np.ndarray, down: np.ndarray
) -> np.ndarray:
    """`up` and `down` are each party's bytes per second. One end of every transfer must have a limit.

    With over 2,000 transfers, the shares are renewed at most once per 3% of the time that has passed, and a transfer
    can end that much late.
    """
    capacity, links = np.concatenate([up, down]), np.stack([senders, receivers + len(up)])
    ends, left = starts.astype(float), sizes.astype(float)
    least_step = _COARSE_STEP if len(sizes) > _MOST_EXACT else 0.0
    pending, now = np.flatnonzero(left > 0), 0.0
    while len(pending):
        has_begun = starts[pending] <= now
        active, next_start = pending[has_begun], starts[pending[~has_begun]].min(initial=np.inf)
        rates = fair_rates(links[:, active], capacity)
        would_end = now + left[active] / rates
        then = max(min(would_end.min(initial=np.inf), next_start), now * (1 + least_step))
        is_done = would_end <= then * (1 + 1e-12)
        ends[active[is_done]] = would_end[is_done]
        left[active] = np.where(is_done, 0, left[active] - rates * (then - now))
        pending, now = pending[left[pending] > 0], then
    return ends


def fair_rates(links: np.ndarray, capacity: np.ndarray) -> np.ndarray:
    """`links` has two rows, with the two links of each transfer."""
    rates, spare = np.zeros(links.shape[1]), capacity.astype(float)
    rising, (first, second) = np.arange(links.shape[1]), links
    while len(rising):
        users = np.bincount(first, minlength=len(spare)) + np.bincount(second, minlength=len(spare))
        share = spare / np.maximum(users, 1)
        at_first, at_second = share[first], share[second]
        # Shares only ever grow, so a link that is the tighter end of all its transfers has found its final one.
        is_full = np.ones(len(spare), dtype=bool)
        is_full[first[at_second < at_first * (1 - 1e-12)]] = False
        is_full[second[at_first < at_second * (1 - 1e-12)]] = False
        is_fixed = is_full[first] | is_full[second]
        rates[rising[is_fixed]] = fixed = np.minimum(at_first, at_second)[is_fixed]
        for ends in (first, second):
            spare -= np.bincount(ends[is_fixed], fixed, minlength=len(spare))
        rising, first, second = rising[~is_fixed], first[~is_fixed], second[~is_fixed]
    return rates
