"""The model of `fedflower check`."""

from torch import nn


def probe(num_classes: int) -> nn.Module:
    """A model for the 8x8 digits, with all that a method can stumble on: statistics, dropout and dormant weights."""
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 8), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.Conv2d(64, 64, (1, 3), padding=(0, 1)), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, num_classes)),
    )
