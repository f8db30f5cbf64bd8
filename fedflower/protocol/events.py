"""How a run goes, as typed events in Flower's log: sentences for people, or JSON for the `fedflower` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from fedflower.base.text import first_few, printable
from fedflower.privacy.wording import rounded_up

PREFIX = "[fedflower] "
_JSON_PREFIX = "[fedflower event] "
_as_json = ContextVar("as_json", default=False)


class Topic(StrEnum):
    FOLDER = "Run folder"
    NOTE = "Note"
    ROUND = "Round"
    RESULT = "Result"
    ERROR = "Error"
    END = "End"


class Event(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    def sentences(self) -> list[tuple[Topic, str]]:
        raise NotImplementedError

    def prose(self) -> str:
        return "".join(_prose(topic, text) for topic, text in self.sentences())


class FolderChosen(Event):
    kind: Literal["folder"] = "folder"
    folder: Path

    def sentences(self) -> list[tuple[Topic, str]]:
        return [(Topic.FOLDER, str(self.folder))]


class Note(Event):
    kind: Literal["note"] = "note"
    text: str

    def sentences(self) -> list[tuple[Topic, str]]:
        return [(Topic.NOTE, self.text)]


class TrainingBegan(Event):
    kind: Literal["began"] = "began"
    rounds_done: int
    rounds: int

    def sentences(self) -> list[tuple[Topic, str]]:
        return [(Topic.ROUND, f"{self.rounds_done}/{self.rounds} starting")]


class RoundEnded(Event):
    kind: Literal["round"] = "round"
    round: int
    rounds: int
    train_loss: float | None = None
    test_accuracy: float | None = None
    balanced_accuracy: float | None = None
    imbalanced: bool = False
    personalised_accuracy: float | None = None
    unscored: dict[str, list[str]] = {}
    epsilon: float | None = None
    failed: int = 0
    trained: bool = True

    @property
    def is_evaluated(self) -> bool:
        return self.test_accuracy is not None or self.personalised_accuracy is not None

    @property
    def scores(self) -> str:
        parts = [] if self.train_loss is None else [f"loss {self.train_loss:.3f}"]
        parts += [] if self.trained else ["no training"]
        balanced = self.balanced_accuracy if self.imbalanced else None
        accuracies = {"accuracy": self.test_accuracy, "balanced": balanced, "personalised": self.personalised_accuracy}
        parts += [f"{label} {value:.1%}" for label, value in accuracies.items() if value is not None]
        if lacking := dict.fromkeys(self.unscored.get("test", []) + self.unscored.get("personalised", [])):
            parts.append(f"scored without {first_few(map(printable, lacking), 4)}")
        parts += [] if self.epsilon is None else [f"epsilon {rounded_up(self.epsilon)}"]
        return ", ".join(parts + [f"{self.failed} failed"] * bool(self.failed))

    def sentences(self) -> list[tuple[Topic, str]]:
        return [(Topic.ROUND, f"{self.round}/{self.rounds} {self.scores}")]


class RunEnded(Event):
    kind: Literal["ended"] = "ended"
    summary: list[str] = []
    error: str = ""
    findings: str = ""
    """What a survey has found, as JSON."""

    def sentences(self) -> list[tuple[Topic, str]]:
        ending = [(Topic.ERROR, self.error), (Topic.END, "failed" if self.error else "finished")]
        return [(Topic.RESULT, line) for line in self.summary] + ending


_ANY_EVENT: TypeAdapter[Event] = TypeAdapter(
    Annotated[FolderChosen | Note | TrainingBegan | RoundEnded | RunEnded, Field(discriminator="kind")]
)


@contextmanager
def emitting_json(wanted: bool) -> Iterator[None]:
    token = _as_json.set(wanted)
    try:
        yield
    finally:
        _as_json.reset(token)


def emit(event: Event) -> None:
    text = f"{_JSON_PREFIX}{event.model_dump_json()}\n" if _as_json.get() else event.prose()
    print(text, end="", flush=True)


def note(text: str) -> None:
    emit(Note(text=text))


def read_event(line: str) -> Event | None:
    # Not always at the start: another thread may have left its own line unfinished.
    _, found, content = line.partition(_JSON_PREFIX)
    try:
        return _ANY_EVENT.validate_json(content) if found else None
    except ValidationError:
        return None


def _prose(topic: Topic, text: str) -> str:
    return "".join(f"{PREFIX}{topic}: {line}\n" for line in text.splitlines())
