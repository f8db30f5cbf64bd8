"""A limit on the size of an input that is read whole."""

from pathlib import Path

from fedflower.base.errors import InputError
from fedflower.base.machine import in_bytes


def check_size(file: Path, megabytes: int, kind: str) -> None:
    """`kind` is what the file should be, such as "a links table"."""
    if file.is_char_device() or file.is_block_device():
        raise InputError(f"{file} is a device, not {kind}.")
    if (size := file.stat().st_size) > megabytes * 10**6:
        raise InputError(f"{file} has {in_bytes(size)}, and {kind} may have {megabytes} MB. Is it the right file?")
