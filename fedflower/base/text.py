"""Text that people wrote, and text for people to read."""

import codecs

_MAX_NAME_LENGTH = 24


def decode_text(content: bytes) -> str:
    """UTF-8 with or without a BOM, UTF-16 with one, and otherwise what Windows saves."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shorten(name: str) -> str:
    """A user's name, fit for one line of a figure or a terminal."""
    return printable(name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 3] + "...")
