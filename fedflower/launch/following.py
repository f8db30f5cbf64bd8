"""Follow what Flower prints, and pick out the server's events."""

import re
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from fedflower.base.errors import RunError
from fedflower.launch.progress import Display
from fedflower.protocol.events import read_event

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Follower:
    """Passes Flower's output on to a log, and the events in it to a display."""

    def __init__(self, display: Display, log: TextIO | None) -> None:
        self.display, self.log = display, log
        self.run_id = ""
        self._last_lines: deque[str] = deque(maxlen=12)

    def follow(self, lines: Iterable[str]) -> bool:
        """Whether every run has ended before the lines did."""
        for coloured in lines:
            line = _COLOUR.sub("", coloured)
            if event := read_event(line):
                line = event.prose()
            self._last_lines.append(line)
            if self.log:
                with suppress(OSError):  # on a full disk, the server must live to say so
                    self.log.write(line)
                    self.log.flush()
            if not self.run_id and (started := re.search(r"started run (\d+)", line)):
                self.run_id = started[1]
            if event:
                self.display.show(event)
            if self.display.is_done:
                return True
        return False

    def failure(self, what: str) -> RunError:
        return RunError(f"{what}. It said:\n{''.join(self._last_lines).rstrip()}")
