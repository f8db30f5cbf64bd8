"""What a checkpoint holds of the server's side of a round: the stored models, and what the parts remember."""

from collections.abc import Mapping
from typing import Any

from fedflower.base.errors import InputError

from .arrays import Model
from .memory import Memory
from .store import DamagedStoreError, Store

_MEMORY = "memory"


class Snapshots:
    """`owners` are the objects whose attributes are kept, by the names that checkpoints give them."""

    def __init__(self, store: Store, owners: Mapping[str, object]) -> None:
        self._store, self._memories = store, {name: Memory(owner) for name, owner in owners.items()}

    def take(self, stores_itself: bool) -> dict[str, Any]:
        """With `stores_itself`, the strategy has taken charge of those attributes that cannot be stored here."""
        store, arrays = self._store, Model()
        saved = {name: memory.save(name, arrays) for name, memory in self._memories.items()}
        store.files.pop(_MEMORY, None)
        if arrays:
            store.files[_MEMORY] = store.open_file()
            store.files[_MEMORY].put(_MEMORY, arrays)
        watched = (name for name in saved if not (stores_itself and name == "strategy"))
        return {
            "store": store.flush(),
            "attributes": {name: stored for name, (stored, _) in saved.items()},
            "unstored": [f"The {name} keeps {item}" for name in watched for item in saved[name][1]],
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        if snapshot.get("unstored"):
            raise InputError(f"The run cannot be resumed. {unstored_warning(snapshot)}")
        remembered = {name: stored for name, stored in snapshot.get("attributes", {}).items() if stored}
        if unknown := remembered.keys() - self._memories.keys():
            raise DamagedStoreError(f"it holds the state of {min(unknown)!r}, which this run does not have")
        self._store.restore(snapshot["store"])
        arrays = self._store.files[_MEMORY].get(_MEMORY) if _MEMORY in self._store.files else {}
        for name, stored in remembered.items():
            self._memories[name].load(stored, arrays)


def unstored_warning(snapshot: dict[str, Any]) -> str:
    return (
        f"{snapshot['unstored'][0]}, which no checkpoint can hold. Keep such state as numpy arrays, numbers and "
        "containers of them, or override `snapshot` and `restore`."
    )
