"""The shares of a study that several jobs run at once in one folder."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from filelock import BaseFileLock, FileLock, Timeout

from fedflower.base.errors import InputError
from fedflower.runs.folder import LOG_FILE
from fedflower.studies.expansion import Study
from fedflower.studies.run_configs import identity_of


@dataclass(frozen=True)
class StudyPart:
    number: int = 1
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not found or not 1 <= int(found[1]) <= int(found[2]):
            raise InputError(f"--part {text!r} must be I/N with I from 1 to N, such as 1/4.")
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"part {self.number}/{self.count}" if self.count > 1 else "the whole study"

    @property
    def log_file(self) -> str:
        return f"flower-{self.number}-of-{self.count}.log" if self.count > 1 else LOG_FILE

    def share_of(self, study: Study) -> Study:
        """A tuned arm stays whole, so that no part waits for another's trials."""
        own = slice(self.number - 1, None, self.count)
        searches = study.searches[own]
        tried = {identity_of(candidate.trial) for search in searches for candidate in search.candidates}
        trials = {name: config for name, config in study.trials.items() if identity_of(config) in tried}
        return replace(study, runs=dict(list(study.runs.items())[own]), searches=searches, trials=trials)

    def lock(self, folder: Path) -> BaseFileLock:
        """Held while the part runs."""
        return FileLock(folder / f".part-{self.number}-of-{self.count}", timeout=0)

    def check_free(self, folder: Path) -> None:
        for other in live_parts(folder):
            if other == self or other.count != self.count:
                raise InputError(f"{folder} is in use by a live run of {other}. Wait for it, or stop it first.")


def bookkeeping(folder: Path) -> BaseFileLock:
    """Held for a moment, to start or end a part and to write study.json."""
    return FileLock(folder / ".bookkeeping")


def live_parts(folder: Path) -> Iterator[StudyPart]:
    for file in folder.glob(".part-*-of-*"):
        part = StudyPart(*map(int, re.findall(r"\d+", file.name)))
        try:
            with part.lock(folder):
                pass
        except Timeout:
            yield part
