"""The declared keys by name, and the lists that derive from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from fedflower.config.keys import AllKeys
from fedflower.config.keys.declaration import AUTO, Declaration


def kebab(name: str) -> str:
    return name.replace("_", "-")


def canonical_key(key: str) -> str:
    return kebab(key.strip().lower())


@dataclass(frozen=True, kw_only=True)
class Key(Declaration):
    """All that is known of one config key."""

    name: str
    owner: str
    type: Any
    default: Any
    help: str

    @property
    def choices(self) -> tuple[str, ...]:
        """The built-in values, if it has any."""
        if get_origin(self.type) is Literal:
            return (AUTO,) * self.is_automatic + get_args(self.type)
        return tuple(self.names() if self.names else ())


def _described(attribute: str, field: FieldInfo) -> Key:
    (declaration,) = (item for item in field.metadata if isinstance(item, Declaration))
    (owner,) = (group.owner for group in AllKeys.__bases__ if attribute in group.model_fields)  # type: ignore[attr-defined]
    default = AUTO if declaration.is_automatic else field.default
    facts = {"name": kebab(attribute), "owner": owner, "type": field.annotation, "default": default}
    return Key(**vars(declaration), **facts, help=field.description or "")


FIELDS = {kebab(attribute): field for attribute, field in AllKeys.model_fields.items()}
KEYS = {kebab(attribute): _described(attribute, field) for attribute, field in AllKeys.model_fields.items()}


def keys_where(condition: Callable[[Key], object]) -> tuple[str, ...]:
    return tuple(name for name, key in KEYS.items() if condition(key))


def choices(key: str) -> tuple[str, ...]:
    return KEYS[key].choices


OPERATIONAL_KEYS = frozenset(keys_where(lambda key: key.role.is_operational))
