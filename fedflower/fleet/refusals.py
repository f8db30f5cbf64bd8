"""How a run names a device that cannot take part, so that `fleet status` finds it in Flower's record of the run."""

import re

REFUSED = " is refused. "


def refusals_in(error: str) -> dict[str, str]:
    """The reasons by the devices' names, in lower case."""
    found = re.findall(rf"\bDevice (\S+)(?: \(partition-id \d+\))?{re.escape(REFUSED)}(.*)", error)
    return {name.casefold(): reason for name, reason in found}
