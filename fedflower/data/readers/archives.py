"""Images that a table refers to by a path: on this machine, on the Hub, or inside a zip file on either."""

import re
import zipfile
import zlib
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from fedflower.base.errors import InputError
from fedflower.data.source import Encoded, Unavailable

_OPEN_ARCHIVES = 16


class ImagePaths:
    def __init__(self, root: Path) -> None:
        self._root = root
        # Opening an archive reads its whole list of members, so it stays open for the next rows.
        self._archive = lru_cache(_OPEN_ARCHIVES)(lambda location: zipfile.ZipFile(self._local(location)))

    def fetch(self, path: str) -> Encoded:
        """`path` may be zip://MEMBER::ARCHIVE, as the `datasets` library writes it."""
        member, _, archive = path.partition("::")
        try:
            if member.startswith("zip://") and archive:
                return self._archive(archive).read(member.removeprefix("zip://").lstrip("/"))
            return self._local(path)
        except KeyError:
            return Unavailable(f"{archive} has no {member.removeprefix('zip://')}")
        except (OSError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            return Unavailable(f"cannot open {archive or path} ({getattr(error, 'strerror', None) or error})")

    def _local(self, location: str) -> Path:
        location = location.removeprefix("file://")
        return _download(location) if "://" in location else self._root / location


def _download(address: str) -> Path:
    from huggingface_hub import constants, hf_hub_download

    short = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+|[^/@]+(?=@))(?:@([^/]+))?/(.+)", address)
    full = re.fullmatch(rf"{re.escape(constants.ENDPOINT)}/datasets/(.+?)/resolve/([^/]+)/(.+)", address)
    if not (found := short or full):
        raise OSError("only files on this machine or on the Hub are read")
    repository, revision, file = found.groups()
    try:
        return Path(
            hf_hub_download(
                repository,
                file if short else unquote(file),
                repo_type="dataset",
                revision=revision and unquote(revision),
            )
        )
    except Exception as error:  # not counted as unreadable, or the cache would keep a passing network fault
        raise InputError(f"Cannot download {address}: {error}. Check the network, and try again.") from None
