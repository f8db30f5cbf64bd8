"""Show the server's events: a progress bar in a terminal, a line now and then elsewhere."""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeRemainingColumn

from fedflower.protocol.events import Event, FolderChosen, Note, RoundEnded, RunEnded, TrainingBegan

_LINE_SECONDS = 30


@dataclass
class RunOutcome:
    folder: Path | None = None
    summary: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    ended: bool = False
    findings: str = ""

    def end(self, event: RunEnded) -> None:
        self.summary, self.errors, self.findings = event.summary, event.error.splitlines(), event.findings
        self.ended = True

    @property
    def error(self) -> str:
        return "\n".join(self.errors)


class Display(AbstractContextManager["Display"]):
    """Follows runs one after another. When `terse`, each gets one line and their notes go unsaid."""

    def __init__(self, names: list[str], quiet: bool = False, terse: bool = False) -> None:
        self.names, self.terse = names, terse
        self.outcomes = [RunOutcome() for _ in names]
        self._index = 0
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TextColumn("{task.fields[scores]}", markup=False),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=86_400,
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("Starting Flower", total=None, scores="")
        self._printed_at = time.monotonic()
        self._shows_accuracy = False

    @property
    def is_done(self) -> bool:
        return self._index == len(self.names)

    def __enter__(self) -> "Display":
        self._progress.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._progress.stop()

    def show(self, event: Event) -> None:
        outcome = self.outcomes[self._index]
        match event:
            case FolderChosen():
                outcome.folder = event.folder
            case Note() if not self.terse:
                self._console.print(event.text, style="dim")
            case TrainingBegan():
                self._shows_accuracy = False
                self._progress.reset(
                    self._task, total=event.rounds, completed=event.rounds_done, description=self._label(), scores=""
                )
            case RoundEnded():
                self._show_round(event)
            case RunEnded():
                outcome.end(event)
                if self.terse:
                    result = f"FAILED. {event.error}" if event.error else " ".join(event.summary[:2])
                    self._console.print(f"{self._label()}: {result}")
                self._printed_at = time.monotonic()
                self._index += 1

    def _label(self) -> str:
        return f"[{self._index + 1}/{len(self.names)}] {self.names[self._index]}" if self.terse else "Round"

    def _show_round(self, event: RoundEnded) -> None:
        # Between evaluations, the last accuracy stays in view.
        if event.is_evaluated or not self._shows_accuracy:
            self._progress.update(self._task, scores=event.scores)
        self._shows_accuracy |= event.is_evaluated
        self._progress.update(self._task, completed=event.round)
        if not self._console.is_terminal and time.monotonic() - self._printed_at > _LINE_SECONDS:
            self._console.print(f"{self._label()} {event.round}/{event.rounds}: {event.scores}")
            self._printed_at = time.monotonic()
