"""Text that people wrote, and text for people to read."""

from collections.abc import Iterable
from typing import NamedTuple

_MAX_NAME_LENGTH = 24


class DecodedText(NamedTuple):
    text: str
    encoding: str
    confidence: float = 1.0
    """It is below 1 where the encoding is an estimate."""

    @property
    def is_unicode(self) -> bool:
        """Whether the encoding is certain. Any but Unicode is an estimate, which the user should hear of."""
        return _is_unicode(self.encoding)


def _is_unicode(encoding: str) -> bool:
    return encoding.lower().startswith(("utf", "ascii"))


def decode(content: bytes, code_page: str = "") -> DecodedText:
    """The one place where bytes become text. `code_page` takes the place of an estimate."""
    import chardet  # late, since its models take a moment to load

    found = chardet.detect(content, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(content) + 1)
    encoding = found["encoding"] or "utf-8"  # None for a binary file, whose reader will refuse it
    confidence = 1.0 if _is_unicode(encoding) else found["confidence"]
    if code_page and not _is_unicode(encoding) and not _is_unicode(code_page):
        encoding, confidence = code_page, 1.0
    return DecodedText(content.decode(encoding, errors="replace"), encoding, confidence)


def decode_text(content: bytes) -> str:
    return decode(content).text


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(items: Iterable[object], limit: int = 10, separator: str = ", ") -> str:
    """The items as "a, b, c and 4 more", of which at most `limit` are named."""
    texts = list(map(str, items))
    gap = separator if "\n" in separator else " "
    return separator.join(texts[:limit]) + (f"{gap}and {len(texts) - limit:,} more" if len(texts) > limit else "")


def shorten(name: str) -> str:
    """A user's name, fit for one line of a figure or a terminal."""
    return printable(name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 3] + "...")
