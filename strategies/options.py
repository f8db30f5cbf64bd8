"""The named, typed options that a class declares as its `Options`."""

from collections.abc import Collection
from functools import cache
from typing import Any

from pydantic import BaseModel, ValidationError

from fedflower.base.errors import InputError, did_you_mean
from fedflower.base.named_values import named_values


def options_of(kind: type, key: str, text: str, sharing_with: Collection[type] = ()) -> Any:
    """The class's options as the config's `key` sets them. A class that declares none gets the text itself.

    `sharing_with` are classes that read the same key, and whose options it may also name.
    """
    if not (model := _model_of(kind)):
        return text
    known = [name for each in (kind, *sharing_with) if (other := _model_of(each)) for name in other.model_fields]
    values = named_values(key, text, example=f"{next(iter(known), 'name')}=1")
    for name in values.keys() - known:
        raise InputError(
            f"{key}: {kind.__name__} has no option {name!r}.{did_you_mean(name, known)} It has: {', '.join(known)}."
        )
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(next(iter(problem["loc"]), ""))
        cause = problem["msg"].replace("Input should", "it must").replace("Field required", "it needs a value")
        raise InputError(f"{key}.{name}" + (f" = {values[name]}" if name in values else "") + f": {cause}.") from None


def _model_of(kind: type) -> type[BaseModel] | None:
    return _validating(declared) if isinstance(declared := getattr(kind, "Options", None), type) else None


@cache
def _validating(declared: type) -> type[BaseModel]:
    namespace = {"__module__": declared.__module__, "model_config": {"frozen": True, "allow_inf_nan": False}}
    return type("Options", (declared, BaseModel), namespace)
