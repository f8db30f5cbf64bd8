"""What the clients in `faulty-clients` do wrong."""

import numpy as np

from fedflower.models.network import Network

_NOISE_LENGTH = 10  # times that of the update


def wrong_labels(labels: np.ndarray, classes: int) -> np.ndarray:
    """Each class is taken for the next, as when a site numbers its classes in another way."""
    return (labels + 1) % classes


def spoilt(
    fault: str, scale: float, start: np.ndarray, trained: np.ndarray, network: Network, rng: np.random.Generator
) -> np.ndarray:
    """The weights that are sent in place of `trained`. Running statistics stay, since a variance must be positive."""
    is_flip, is_spoilt = fault == "sign-flip", np.zeros(len(trained), dtype=bool)
    for span in network.in_travelling(each for each in network.parameters if is_flip or not network.is_dormant(each)):
        is_spoilt[span] = True
    sent, update = trained.copy(), (trained - start)[is_spoilt]
    if is_flip:
        sent[is_spoilt] = start[is_spoilt] - scale * update
    else:
        noise = rng.standard_normal(len(update))
        sent[is_spoilt] += noise * scale * _NOISE_LENGTH * np.sqrt(np.square(update).sum() / np.square(noise).sum())
    return sent
