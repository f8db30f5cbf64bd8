"""The server's lines in Flower's log. People read them under `flwr run`; the `fedflower` command parses them."""

from enum import StrEnum

_PREFIX = "[fedflower] "


class Topic(StrEnum):
    FOLDER = "Run folder"
    NOTE = "Note"
    ROUND = "Round"
    RESULT = "Result"
    ERROR = "Error"
    END = "End"


def announce(topic: Topic, text: str) -> None:
    print("".join(f"{_PREFIX}{topic}: {line}\n" for line in text.splitlines()), end="", flush=True)


def parse_announcement(line: str) -> tuple[Topic, str] | None:
    # Not always at the start: another thread may have left its own line unfinished.
    topic, _, text = line.rstrip("\r\n").partition(_PREFIX)[2].partition(": ")
    return (Topic(topic), text) if topic in list(Topic) else None
