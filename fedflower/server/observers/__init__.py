"""What happens after each round: scores, the metrics line, notes, kept models and the checkpoint."""

from fedflower.server.observers.base import FinishedRound, Observer, RunContext
from fedflower.server.observers.recorder import Recorder

__all__ = ["FinishedRound", "Observer", "Recorder", "RunContext"]
