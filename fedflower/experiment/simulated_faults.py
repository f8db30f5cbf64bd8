"""What the clients in `faulty-clients` do wrong."""

import numpy as np

from fedflower.strategies import Structure

_NOISE_LENGTH = 10  # times that of the update


def wrong_labels(labels: np.ndarray, classes: int) -> np.ndarray:
    """Each class is taken for the next, as when a site numbers its classes in another way."""
    return (labels + 1) % classes


def spoilt(
    fault: str, scale: float, start: np.ndarray, trained: np.ndarray, structure: Structure, rng: np.random.Generator
) -> np.ndarray:
    """The weights that are sent in place of `trained`. Running statistics stay, since a variance must be positive."""
    update = trained - start
    if fault == "sign-flip":
        sent = start - scale * update
        sent[structure.statistics] = trained[structure.statistics]
        return sent
    noise, untrained = rng.standard_normal(len(update)).astype(update.dtype), structure.untrained_in(structure.array)
    noise[untrained] = update[untrained] = 0
    return trained + noise * (scale * _NOISE_LENGTH * np.linalg.norm(update) / np.linalg.norm(noise))
