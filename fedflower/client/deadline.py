"""A client's own deadline. Flower never cancels work, so a hang would block its node for good."""

import faulthandler
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

GRACE_SECONDS = 30


class DeadlineExceeded(BaseException):
    """It is no Exception, so that no `except Exception` in a rule can swallow it."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Interrupt Python code after `seconds`. Native code ignores that, so its process is ended a little later."""

    def interrupt(*_: object) -> None:
        raise DeadlineExceeded(f"exceeded client-timeout = {seconds:g} s")

    can_interrupt = threading.current_thread() is threading.main_thread()
    if can_interrupt:
        previous = signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, seconds)
    faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True, file=sys.__stderr__ or 2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        if can_interrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)
