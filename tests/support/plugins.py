"""Models and rules that tests name as `tests.support.plugins:NAME`."""

import errno
import json
import os
import signal
import time
from pathlib import Path

from torch import nn

from fedflower.rules import RULES
from fedflower.runs.checkpoint import Checkpoint
from fedflower.runs.client_states import ClientStates


def perceptron(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 12), nn.Tanh(), nn.Linear(12, num_classes))


def tiny(num_classes):
    """The model of the fixtures in format-1-parts, so it must stay as it is."""
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 2), nn.Linear(2, num_classes))


def with_batchnorm(num_classes):
    body = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1)]
    return nn.Sequential(*body, nn.Linear(288, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, num_classes))


def wrong_outputs(num_classes):
    return perceptron(num_classes + 1)


class UsesView(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(144, num_classes)

    def forward(self, images):
        return self.head(self.conv(images).view(len(images), -1))


def _pause(marker):
    """Tell the test that the moment has come, and wait to be killed. A later attempt passes."""
    if not Path(marker).exists():
        Path(marker).touch()
        time.sleep(600)


def _fill_the_disk_until_gone(marker):
    """This worker's next write of a client's state fails."""
    save = ClientStates.save

    def fails_once(*arguments):
        ClientStates.save = save
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if marker.exists():
        ClientStates.save = fails_once


class Faulty(RULES["moon"]):
    """MOON, so with client state. `rule-options` is JSON: {"faults": {"ROUND/CLIENT": KIND}, "marker": PATH}."""

    def finish(self):
        super().finish()
        options = json.loads(self.config.rule_options or "{}")
        fault = options.get("faults", {}).get(f"{self.trainer.server_round}/{self.trainer.client}")
        if fault == "nan":
            self.network.flat[0] = float("nan")
        elif fault == "raise":
            raise ValueError("a fault in the rule")
        elif fault == "hang":
            time.sleep(600)
        elif fault == "pause":
            _pause(options["marker"])
        elif fault == "full-disk":
            _fill_the_disk_until_gone(Path(options["marker"]))
        elif fault == "die" and not Path(options["marker"]).exists():
            Path(options["marker"]).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    @classmethod
    def check(cls, config, network):
        """Runs on the server, which lets it stop between a round's files and the manifest that commits them."""
        options = json.loads(config.rule_options or "{}")
        if "pause-in-checkpoint" in options:
            commit = Checkpoint.commit

            def late_commit(checkpoint, folder):
                if checkpoint.round == options["pause-in-checkpoint"]:
                    _pause(options["marker"])
                commit(checkpoint, folder)

            Checkpoint.commit = late_commit


def faulty(**options):
    return {"local-rule": "tests.support.plugins:Faulty", "rule-options": json.dumps(options, default=str)}


def wide_features(num_classes):
    body = [nn.Conv2d(3, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU(), nn.Flatten(), nn.Linear(24 * 64, 96)]
    return nn.Sequential(*body, nn.ReLU(), nn.Linear(96, num_classes))
