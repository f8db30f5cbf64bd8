"""How a config key describes itself. Sweeps, report groups, the rules of resuming and the docs derive from this."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

MAX_CLIENTS = 20_000
MAX_ROUNDS = 1_000_000
AUTO = "auto"


class Role(StrEnum):
    TASK = "task"
    """Changes the result: what is learned, and from which data."""
    METHOD = "method"
    """Changes the result: how the clients' models meet."""
    RECORD = "record"
    """Changes what is measured or kept beside the result."""
    OPERATION = "operation"
    """Changes only how the run is carried out, so a resumed run may change it."""
    LAUNCH = "launch"
    """Belongs to one start of a run, and is not stored with it."""

    @property
    def changes_result(self) -> bool:
        return self in (Role.TASK, Role.METHOD)

    @property
    def is_operational(self) -> bool:
        return self in (Role.OPERATION, Role.LAUNCH)


@dataclass(frozen=True)
class When:
    """The condition for reading a key: in words for the docs, and as a test of the config and its traits."""

    text: str
    holds: Callable[[Any, Any], bool]


ALWAYS = When("", lambda config, traits: True)
BY_STRATEGY = When("the strategy lists it", lambda config, traits: False)
"""For keys that are read only by the strategies that list them in `config_keys`."""


def when(name: str, *values: str, plugins: bool = False) -> When:
    """The key `name` has one of `values`. With `plugins`, it may also name users' code, which may read any."""

    def holds(config: Any, traits: Any) -> bool:
        value = getattr(config, name.replace("-", "_"))
        return value in values or (plugins and ":" in value)

    return When(f"`{name}` is {' or '.join([*values, *(['your own'] if plugins else [])])}", holds)


@dataclass(frozen=True)
class Declaration:
    role: Role = Role.TASK
    read: When = ALWAYS
    names: Callable[[], Collection[str]] | None = None
    """The built-in values of a key that also takes others. Their spelling is tidied, and no file can shadow them."""
    plugin: Literal["class", "function"] | None = None
    """What `module:name` must be, where the key takes users' code."""
    path: Literal["server", "operator"] | None = None
    """On whose machine the file lies, where the key takes an input's path."""
    is_list: bool = False
    """Its text is items with commas between them, so a TOML list will do too."""
    names_itself: bool = False
    """Its value needs no key beside it in a run's name."""
    stays_on_server: bool = False
    reads_data: bool = False
    """It says how a data set's files are read, so `evaluate` takes it too."""
    is_automatic: bool = False
    """Its default is `auto`, which the product settles. The declared value holds where nothing speaks for another."""
    changes_on_resume: bool = False
    """A resumed run may change it, although it is not operational."""
    changes_step_cost: bool = True
    """False where runs that differ only in this key can share one model and one trial of its speed."""


def key(default: Any, description: str, role: Role = Role.TASK, **facts: Any) -> Any:
    """`facts` are the fields of Declaration, and pydantic's limits such as `ge`."""
    own = {name: facts.pop(name) for name in list(facts) if name in Declaration.__dataclass_fields__}
    field = Field(default, description=description, **facts)
    field.metadata.append(Declaration(role, **own))
    return field


class Keys(BaseModel):
    """The keys of one owner."""

    owner: ClassVar[str]
