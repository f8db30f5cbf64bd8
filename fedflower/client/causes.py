"""What a device tells the server of an error or a note. Any text may name one of its files, so only its log gets that.

The ClientApp imports this for every message, so it must stay quick to import.
"""

import os
import re
import sys
import traceback

from fedflower.base.errors import InputError, ProtocolError

SEE_LOG = "The device's log has the details."
# What the server hears of a text with these words. A text with none of them is withheld, so a new one cannot leak.
_GISTS = {
    "does not exist": "the path of its data does not exist",
    "Cannot list": "a folder of its data cannot be listed",
    "no readable training image": "it has no readable training image",
    "no labelled images": "it has no labelled images",
    "no images laid out as": "its images are not laid out as CLASS/IMAGE",
    "has several tables": "its folder has several tables",
    "is not a folder, a CSV": "its data is not a folder, a CSV or a Parquet file",
    "16-bit or float": "it has 16-bit or float images",
    "is measured on the images": "its images need a scaling of their own",
    "almost no contrast": "some of its images have almost no contrast",
    "No training image has the class": "some of its test images have a class that it does not train on",
    "test images have the class": "all its test images have one class",
    "has no training split": "its data has no training split, so another is taken as the whole set",
    "is not Unicode": "its label table is not Unicode",
    "Every test image is": "none of its test images is new to its training images",
    "several labels": "a row of its table may have several labels",
    "may be one class": "two of its classes have nearly the same name",
    "nothing is read from": "a table in its folder is not read",
    "classes that the run does not know": "it has a class that the run does not know",
    "data cache": "its data cache cannot be written",
    "The state of client": "its state is missing or damaged",
    "out of memory": "out of memory",
    "can't allocate memory": "out of memory",
    "CUDA error": "its GPU has failed",
    "cuDNN": "its GPU has failed",
}
_KEYS = re.compile(
    r"(?<![\w./\\-])((?:image|label|client|split|group)-column|image-(?:folder|size)|test-(?:split|share)"
    r"|missing-labels|class-names|table-encoding|pixel-range|init-weights|local-rule)(?![\w/\\-]|\.\w)"
)
_LIKE_A_FILE = re.compile(r"[/\\]|\w\.\w")


class TellableError(InputError):
    """Its message was written for the server, and holds nothing that was read from the device's data or disk."""


def is_simulated() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def log(text: str) -> None:
    print(f"[fedflower] {text}", file=sys.stderr, flush=True)


def cause_of(error: BaseException) -> str:
    """Writes the whole error to the device's log, and returns what the server may hear."""
    is_expected = isinstance(error, InputError | FloatingPointError)
    if is_expected:
        log(str(error))
    else:
        traceback.print_exception(error)
    if isinstance(error, TellableError | ProtocolError) or _is_literal(error):
        return str(error) if is_expected else f"{type(error).__name__}: {error}"
    number = getattr(error, "errno", None) or getattr(error.__cause__, "errno", None)
    cause = os.strerror(number) if isinstance(number, int) else ""
    kind = "it cannot use its data or the run's settings" if is_expected else type(error).__name__
    return f"{gist(str(error), f'{kind}: {cause}' if cause else kind)} {SEE_LOG}"


def gist(text: str, otherwise: str) -> str:
    """A sentence in fixed words, with the keys that `text` names."""
    keys = " or ".join(dict.fromkeys(_KEYS.findall(text)))
    said = next((fixed for words, fixed in _GISTS.items() if words in text), otherwise)
    return f"{said}." + (f" See {keys}." if keys else "")


def _is_literal(error: BaseException) -> bool:
    """Whether the message stands word for word in the code that raised it, and so holds nothing of this device."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return (
        bool(frames and str(error))
        and str(error) in frames[-1].f_code.co_consts
        and not _LIKE_A_FILE.search(str(error))
    )
