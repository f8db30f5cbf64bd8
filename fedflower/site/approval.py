"""From a plug-in that a run has brought, to one that the staff have read and pinned."""

import json
import tokenize
from base64 import b64decode, b64encode
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path
from typing import Self

from fedflower.base import owner_only
from fedflower.base.errors import InputError
from fedflower.base.plugins import is_plugin, loose_files
from fedflower.base.text import printable
from fedflower.client.approved_code import Sources, digest_of, sources_here
from fedflower.fleet import layout
from fedflower.fleet.policy import pin_plugin
from fedflower.runs.atomic import write_bytes, write_json

_OFFERS = "offered-plugins.json"  # in a form that Python cannot import


def keep_offers(state_folder: Path, offers: dict[str, Sources]) -> None:
    """Only the latest run's, so that runs cannot fill the disk."""
    encoded = {spec: {name: b64encode(text).decode() for name, text in each.items()} for spec, each in offers.items()}
    write_json(state_folder / _OFFERS, encoded)
    owner_only.close(state_folder / _OFFERS)


def waiting_offers(state_folder: Path, pins: dict[str, str]) -> dict[str, Sources]:
    try:
        stored = json.loads((state_folder / _OFFERS).read_bytes())
        offers = {spec: {name: b64decode(text) for name, text in each.items()} for spec, each in stored.items()}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, AttributeError):
        raise InputError(f"{state_folder / _OFFERS} is damaged. Delete it, and have the run started again.") from None
    return {spec: each for spec, each in offers.items() if spec not in pins or (each and digest_of(each) != pins[spec])}


@dataclass(frozen=True)
class Candidate:
    """It is read once, so what is pinned is what was shown."""

    spec: str
    sources: Sources
    origin: str
    is_copied: bool

    @classmethod
    def find(cls, spec: str, offered: Sources) -> Self:
        if not is_plugin(spec):
            raise InputError(f"{spec!r} is not of the form module:name, as in my_code:build.")
        if offered:
            if not all(name.endswith(".py") and name.removesuffix(".py").isidentifier() for name in offered):
                raise InputError(f"The files that came for {spec} are not loose modules, so it cannot be approved.")
            return cls(spec, offered, "came with a run", is_copied=True)
        if not (sources := sources_here(spec)):
            raise InputError(
                f"No Python source of {spec} has come with a run, is installed here or lies in the current directory, "
                "so it cannot be approved."
            )
        is_loose = bool(loose_files(spec)) and not spec.rpartition(":")[0].endswith(".py")
        return cls(spec, sources, "is on this machine", is_copied=is_loose)

    @property
    def digest(self) -> str:
        return digest_of(self.sources)

    def listing(self) -> str:
        """As Python would read it, and with no character that could make a terminal hide a line."""
        lines = []
        for name, source in sorted(self.sources.items()):
            try:
                text = decode_source(source)
            except (SyntaxError, UnicodeError, LookupError, tokenize.TokenError):
                raise InputError(f"{name} is not Python's text, so {self.spec} cannot be approved.") from None
            numbered = enumerate(text.removesuffix("\n").split("\n"), 1)
            lines += [f"----- {name} -----", *(f"{at:5}  {printable(line.expandtabs())}" for at, line in numbered), ""]
        return "\n".join(lines)

    def approve(self, policy_file: Path) -> None:
        if self.is_copied:
            folder = policy_file.parent / layout.PLUGINS / self.digest
            for name, source in self.sources.items():
                write_bytes(folder / name, source)
                (folder / name).chmod(0o644)  # root writes it, and the service reads it
            for each in (folder, folder.parent):
                each.chmod(0o755)
        pin_plugin(policy_file, self.spec, self.digest)
