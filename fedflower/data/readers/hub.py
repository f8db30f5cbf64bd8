"""Data sets from the Hugging Face Hub."""

import re
import threading
from typing import Any

from fedflower.base.errors import InputError, did_you_mean
from fedflower.config import Config
from fedflower.data.names import TRAIN, split_named
from fedflower.data.readers.arrow import NamedTable, quiet_datasets, read_tables
from fedflower.data.source import Source

PROBE_SECONDS = 5.0


def read_hub(name: str, config: Config) -> Source:
    """`name` is a Hub id, with `:subset` after it where the set has several, and `@revision` to pin one."""
    repository = re.split("[:@]", name)[0]
    subset, revision = (found[1] if (found := re.search(f"{mark}([^:@]+)", name)) else None for mark in ":@")
    offline = _probe(repository)
    import datasets

    if offline and revision:  # the library would quietly take whichever revision it downloaded last
        raise _refusal(repository, f"HF_HUB_OFFLINE is set, so the revision {revision!r} cannot be checked. Unset it")
    pinned: dict[str, Any] = {"revision": revision} if revision else {}
    try:
        with quiet_datasets(progress=True):
            tables = datasets.load_dataset(repository, subset, **pinned)
    except Exception as error:  # the library raises many types, from several HTTP clients
        if offline:
            raise _refusal(repository, "HF_HUB_OFFLINE is set, and it has not been downloaded. Unset it") from None
        check = f"Check that it has the revision {revision!r}" if revision else "Try again"
        raise _refusal(repository, f"the download failed ({error}). {check}, name a subset as ID:SUBSET") from None
    named = [
        NamedTable(split, table, TRAIN if len(tables) == 1 else split_named(split) or split)
        for split, table in tables.items()
    ]
    if all(table.split != TRAIN for table in named):
        raise InputError(f"{name} has the splits {', '.join(tables)}, and none is named train. Use a local copy.")
    return read_tables(named, name, config)


def _probe(repository: str) -> bool:
    """Refuse within seconds what the library would retry for minutes. True when the user has chosen to be offline."""
    from huggingface_hub import HfApi, constants, errors

    if constants.HF_HUB_OFFLINE:
        return True
    outcome: list[Exception | None] = []

    def ask() -> None:
        try:
            HfApi().dataset_info(repository, timeout=PROBE_SECONDS)
            outcome.append(None)
        except Exception as error:
            outcome.append(error)

    # A thread, since no timeout of the HTTP client covers name resolution or retries.
    asker = threading.Thread(target=ask, daemon=True)
    asker.start()
    asker.join(PROBE_SECONDS)
    problem = outcome[0] if outcome else TimeoutError()
    if problem is None:
        return False
    if isinstance(problem, errors.RepositoryNotFoundError | errors.HFValidationError):
        raise _refusal(repository, "the Hub has no such public data set. Check the id, log in with `hf auth login`")
    raise _refusal(repository, f"the Hub at {constants.ENDPOINT} cannot be reached. Check the network")


def _refusal(repository: str, cause_and_remedy: str) -> InputError:
    hint = "" if "/" in repository else did_you_mean(repository, ("digits", "cifar10"))
    return InputError(
        f"Cannot get the data set {repository!r}, which is no local path: {cause_and_remedy}, "
        f"or set dataset to a local folder or to digits, which needs no download.{hint}"
    )
