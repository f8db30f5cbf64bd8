import warnings

from opacus.accountants import RDPAccountant


def opacus_epsilon(history, delta=1e-5):
    """`history` has (noise multiplier, sampling rate, steps)."""
    accountant = RDPAccountant()
    accountant.history = list(map(tuple, history))
    with warnings.catch_warnings(action="ignore"):
        return accountant.get_epsilon(delta, alphas=[*RDPAccountant.DEFAULT_ALPHAS, 11, 80, 128, 256])
