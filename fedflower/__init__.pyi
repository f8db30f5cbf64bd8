from fedflower.api import *  # noqa: F403
from fedflower.api import __all__ as __all__

__version__: str
