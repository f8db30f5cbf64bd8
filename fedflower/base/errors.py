"""Errors that users see as one message, with no traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something that the user gave is wrong. The message names the cause and the remedy."""


class ProtocolError(InputError):
    """A check of keys, masks or seals has failed. The message holds nothing of a device's data."""


class RunError(RuntimeError):
    """A run started and could not finish."""


def did_you_mean(typed: str, known: Iterable[str], count: int = 1) -> str:
    """A sentence, with a leading space, that suggests the nearest names; empty when none is near."""
    near = difflib.get_close_matches(typed, list(known), n=count, cutoff=0.6)
    return f" Did you mean {' or '.join(repr(name) for name in near)}?" if near else ""
