from topologies import *  # noqa: F403
