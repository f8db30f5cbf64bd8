"""The observer that tells the user of clients that failed or trained on nothing, once for each."""

from fedflower.protocol.events import note
from fedflower.server.observers.base import FinishedRound, Observer
from fedflower.strategies import DROPPED_OUT


class ClientNotes(Observer):
    stored_as = "ClientNotes"

    def record(self, finished: FinishedRound) -> None:
        fleet, by_reason = self.run.fleet, dict[str, list[int]]()
        for client, reason in finished.line["failures"].items():
            by_reason.setdefault(reason, []).append(client)
        for reason, clients in by_reason.items():
            if reason != DROPPED_OUT and (new := self._untold(reason, clients)):
                note(f"Round {finished.number}, {fleet.describe(new)} failed: {reason}")
        if new := self._untold("idle", finished.line.get("idle_clients", [])):
            note(f"Round {finished.number}, {fleet.describe(new)} trained on nothing, for want of images.")

    def _untold(self, topic: str, clients: list[int]) -> list[int]:
        told = self.state.setdefault(topic, [])
        # Hundreds of simulated clients that fail alike would bury all else, while each device matters to its operator.
        new = [] if told and self.run.fleet.roster.simulation else [client for client in clients if client not in told]
        told += new
        return new
