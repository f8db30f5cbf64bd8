"""A strategy's code on the client."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from fedflower.base.errors import InputError

from .arrays import Model
from .model_stack import Models
from .part import Structure
from .transport.mailbox import Mailbox
from .transport.messages import clients_of
from .transport.records import configs_in


class Turn:
    """What one client does in one round, before and after it trains. A strategy names its subclass as `client_turn`.

    A model is a dict of numpy arrays. In fedflower, "weights" holds all its floats as one vector, and each further
    part that the strategy sends is there as "PART/weights". `state` maps names to arrays, and lasts until the client's
    next turn.
    """

    stored_models: ClassVar[float] = 0
    """How many models' worth a client keeps in `state`, for `fedflower plan`."""
    sends_parts: ClassVar[bool] = True
    """False where the further parts only travel to the client."""
    options: Any = ""
    """The strategy's."""

    def __init__(
        self, mailbox: Mailbox, state: Model, config: Any, structure: Structure, loss_of: Callable[[Model], float]
    ) -> None:
        self.state, self.config, self.structure = state, config, structure
        self.client = clients_of(mailbox.content)[mailbox.slot]
        self.server_round: int = configs_in(mailbox.content)["config"]["server-round"]  # type: ignore[assignment]
        self.content = mailbox.content
        self.metrics: dict[str, float] = {}
        """Numbers for the server. An Update has them, and metrics.jsonl gets their means over the clients."""
        self._mailbox, self._loss_of = mailbox, loss_of
        self._received: Model | None = None

    def __init_subclass__(cls, is_for_run: bool = False) -> None:
        super().__init_subclass__()

    @property
    def received(self) -> Model:
        """The server's model or, under gossip, the aggregate of the client's own and its neighbours'."""
        if self._received is None:
            self._received = self._mailbox.receive()
        return self._received

    def neighbours(self) -> Models:
        """The models before they are aggregated. Until a round has finished there is one, which all clients share."""
        return self._mailbox.neighbours().merged()

    def loss_of(self, model: Model) -> float:
        """The model's mean cross-entropy on the client's training images, without augmentation; 0 if it has none."""
        return self._loss_of(model)

    def answer(self, question: str) -> Mapping[str, Any]:
        """Numbers or arrays for the strategy's `ask`. No change of `state` is kept."""
        if question != "loss":
            raise InputError(f"it has no answer to {question!r}. Give the strategy a `client_turn` with `answer`")
        return {"loss": self.loss_of(self.received)}

    def start(self) -> Model:
        """The model to train from. Its further parts go back as they are, unless `finish` replaces them."""
        return self.received

    def correction(self) -> Model | None:
        """What is added to the gradient of every local step, after clipping. It is asked for after `start`."""
        return None

    def finish(self, trained: Model, rate_sum: float) -> Model:
        """What to send. `rate_sum` adds up the learning rates of the steps, and is 0 where none was taken."""
        return trained


def require_plain_sgd(method: str, config: Any) -> None:
    if config.optimizer != "sgd" or config.momentum:
        raise InputError(
            f"{method} reads a client's mean gradient off the distance that it has moved, which holds for plain SGD "
            "only. Set optimizer = sgd and momentum = 0."
        )
