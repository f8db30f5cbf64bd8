"""Rules that show what happens to Ray's workers. `rule-options` is a folder for their notes."""

import os
from pathlib import Path

from fedflower.client import handlers
from fedflower.rules import LocalRule
from tests.support.real_flower import wait_for


class MeetsTheOthers(LocalRule):
    """Finishes only if all clients train at the same time."""

    def prepare(self):
        folder = Path(self.config.rule_options)
        (folder / str(os.getpid())).touch()
        wait_for(lambda: len(list(folder.iterdir())) == self.config.num_clients, 60)


class LosesItsGpuOnce(LocalRule):
    def prepare(self):
        note = Path(self.config.rule_options, "pid")
        if (self.trainer.server_round, self.trainer.client) == (2, 0) and not note.exists():
            note.write_text(str(os.getpid()))
            handlers.has_lost_its_gpu = lambda: True
        if note.exists() and note.read_text() == str(os.getpid()):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
