"""Models and rules for runs whose models stay in the workers."""

import os
import time
from pathlib import Path

import torch
from torch import nn

from fedflower.rules import LocalRule


def with_batchnorm(num_classes):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, num_classes))


def small(num_classes):
    return wide(num_classes, 8)


def wide(num_classes, width=30_000):
    layers = nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, num_classes))


class SometimesFails(LocalRule):
    """By an error, by a model that is not finite, or by a loss that is not."""

    def loss(self, images, labels):
        return super().loss(images, labels) + (torch.inf if self._kind == 0 else 0)

    def finish(self):
        if self._kind == 1:
            self.network.flat[5] = torch.nan
        if self._kind == 2:
            raise ValueError("it has a bad day")

    @property
    def _kind(self):
        return (self.trainer.client + 2 * self.trainer.server_round) % 7


class DiesAndThenHangs(LocalRule):
    """Each once. `rule-options` is a folder for its notes."""

    def prepare(self):
        name = {4: "dies", 6: "hangs"}.get(self.trainer.server_round)
        if name and not (note := Path(self.config.rule_options, name)).exists():
            note.touch()
            os._exit(1) if name == "dies" else time.sleep(600)
