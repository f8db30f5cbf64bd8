"""A device's policy. Its staff own the file, and nothing that a run sends can change it."""

import json
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

from flwr.app import UserConfig
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from fedflower.base.errors import InputError, did_you_mean
from fedflower.base.limits import check_size
from fedflower.base.text import decode_text
from fedflower.config.catalogue import kebab
from fedflower.runs.atomic import write_bytes

EXAMPLE = """\
# What this site allows. It counts from the device's next message on, and no run can change it.
# Each line shows the default, or an example where it begins with #. `fedflower site status` checks the file.

# Folders that a run may name as `dataset` or `image-folder`, beside the device's own dataset.
folders = []

# Data sets that a run may have the device download, such as "cifar10". A model's weights come from the server.
downloads = []

# Columns of the device's tables that a run may name, as in `label-column`. The values of that one reach the server.
columns = []

# A run must have at least this many sites.
least-sites = 1

# With true, the device takes part only in runs whose server cannot read its update.
blind-server = false

# No update, score, sum or count leaves the device with fewer images behind it.
least-images = 1

# A privacy budget over all runs. With it, the device takes part only in runs with dp-level = image.
# dp-epsilon = 8.0
# dp-delta = 1e-5
# No budget covers the scores on images that a run holds out. With this line too, the device sends none.
# dp-scores = false

# `fedflower site approve` adds a line for each plug-in, with its hash. Delete the line to withdraw the approval.
"""


class Policy(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", alias_generator=kebab)

    folders: list[str] = []
    downloads: list[str] = []
    columns: list[str] = []
    least_sites: int = Field(1, ge=1)
    blind_server: bool = False
    least_images: int = Field(1, ge=1)
    dp_epsilon: float | None = Field(None, ge=0.01, le=1000)
    dp_delta: float | None = Field(None, ge=1e-15, le=0.1)
    dp_scores: bool = True
    plugins: dict[str, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = {}

    @field_validator("folders")
    @classmethod
    def _folders_are_absolute(cls, folders: list[str]) -> list[str]:
        if (relative := next((folder for folder in folders if not folder.startswith("/")), None)) is not None:
            raise ValueError(f"{relative!r} must be an absolute path")
        return folders

    @model_validator(mode="after")
    def _budget_is_whole(self) -> Self:
        if (self.dp_delta or not self.dp_scores) and not self.dp_epsilon:
            raise ValueError(f"{'dp-delta' if self.dp_delta else 'dp-scores'} needs dp-epsilon beside it")
        return self

    def imposed_on(self, node_config: UserConfig) -> UserConfig:
        """The node config under which the trainer works. Where both set a limit, the stricter holds."""
        limits = {"dp-epsilon": min, "dp-delta": min, "least-images": max, "least-sites": max}
        own = self.model_dump(by_alias=True, exclude_defaults=True)
        return node_config | {
            key: pick(own[key], node_config.get(key, own[key])) for key, pick in limits.items() if key in own
        }


def read_policy(file: Path) -> Policy:
    """Without the file, the defaults hold."""
    return _parsed(_text(file), file)


def pin_plugin(file: Path, spec: str, digest: str) -> None:
    """Changes one line, so that the staff's comments stay."""
    text = _text(file)
    before = _parsed(text, file)
    lines = [line for line in text.splitlines() if not _pins(line, spec)]
    table = "" if "[plugins]" in (line.partition("#")[0].strip() for line in lines) else "plugins."
    line = f'{table}{json.dumps(spec, ensure_ascii=False)} = "{digest}"'
    text = "\n".join([*lines, line, ""])
    with suppress(InputError):
        if _parsed(text, file) == before.model_copy(update={"plugins": before.plugins | {spec: digest}}):
            write_bytes(file, text.encode())
            file.chmod(0o644)  # root writes it, and the service reads it
            return
    raise InputError(f"The plug-ins in {file} are not written one to a line. Add this one by hand: {line}")


def _pins(line: str, spec: str) -> bool:
    try:
        values = tomllib.loads(line)
    except tomllib.TOMLDecodeError:
        return False
    return list(values.get("plugins", values)) == [spec]


def _text(file: Path) -> str:
    try:
        file.lstat()
    except FileNotFoundError:
        return EXAMPLE
    try:
        check_size(file, 1, "a policy")
        return decode_text(file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def _parsed(text: str, file: Path) -> Policy:
    try:
        return Policy.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file} is not valid TOML: {error}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            hint = did_you_mean(key, map(kebab, Policy.model_fields))
            raise InputError(f"{file} has the unknown key {key!r}.{hint}") from None
        raise InputError(
            f"In {file}, {key + ': ' if key else ''}{first['msg'].removeprefix('Value error, ')}."
        ) from None
