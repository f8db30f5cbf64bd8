"""Whether a data set names the owners of its images, which decides `partition = auto`."""

import re

from fedflower.config import KEYS, Config
from fedflower.data import names
from fedflower.data.loading import cached_dataset, plain_dataset
from fedflower.data.readers import find_origin
from fedflower.data.readers.columns import NoOwnersError
from fedflower.data.readers.site_folders import has_site_folders

_DEALING_KEYS = ("dirichlet-alpha", "samples-per-client", "size-skew")


def with_partition(config: Config) -> Config:
    if not config.is_auto("partition"):
        return config
    return config.replace(partition="natural" if _follows_owners(config) else "dirichlet")


def _follows_owners(config: Config) -> bool:
    if config.dataset == "digits":
        return False
    origin = find_origin(config)
    if origin.class_folders:
        return has_site_folders(origin.class_folders, config)
    # A table can be read either way, so a user who says how to deal its rows gets that.
    values = config.to_dict()
    if not origin.may_name_owners or any(values[key] != KEYS[key].default for key in _DEALING_KEYS):
        return False
    # A cached Hub set must open without a network.
    if not (origin.stamp or config.client_column) and (plain := cached_dataset(config)):
        unused = re.findall(r"'([^']*)'", plain.reading.taken.get("unused columns", ""))
        if not names.usual_column(unused, names.CLIENT_COLUMNS):
            return False
    try:
        owners = len(plain_dataset(config.replace(partition="natural")).owner_names)
    except NoOwnersError:
        return False
    return owners > 1 if config.is_auto("num-clients") else owners == config.num_clients
