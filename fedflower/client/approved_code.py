"""The plug-ins that a device's staff have approved. Its trainer imports no others."""

import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path

from fedflower.base import plugins
from fedflower.base.text import printable
from fedflower.client.causes import TellableError

Sources = dict[str, bytes]
"""A plug-in's files by their paths as modules."""


class NotApprovedError(TellableError):
    def __init__(self, spec: str, has_changed: bool) -> None:
        state = "has changed since its staff approved it, or is missing" if has_changed else "is not approved there"
        super().__init__(f"the plug-in {printable(spec)} {state}. They can approve it with `fedflower site approve`.")


def digest_of(sources: Sources) -> str:
    digest = hashlib.sha256()
    for name, source in sorted(sources.items()):
        for part in (name.encode(), source.replace(b"\r\n", b"\n")):
            digest.update(b"%d\0%b" % (len(part), part))
    return digest.hexdigest()


def sources_here(spec: str) -> Sources:
    """The files that importing it in this process would run."""
    return {name: file.read_bytes() for name, file in plugins.source_files(spec).items()}


def load_only(pins: Mapping[str, str], copies: Path) -> None:
    """`copies` has a folder, named after its hash, for each plug-in that is not installed."""
    sys.path += [str(copies / digest) for digest in pins.values()]

    def check(spec: str) -> None:
        try:
            is_approved = spec in pins and digest_of(sources_here(spec)) == pins[spec]
        except OSError:
            is_approved = False
        if not is_approved:
            raise NotApprovedError(spec, has_changed=spec in pins)

    plugins.guards.append(check)
