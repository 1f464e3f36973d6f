"""`tf.contrib.training.HParams`: named values, each of which keeps the type that it began with.

The first value of a name fixes its type, and whether it is a list. `set_hparam` checks later values
against that, and `parse` uses it to read them from text.
"""

from __future__ import annotations

import json
import numbers
import re
from collections.abc import Mapping
from typing import Any

from inputfns.errors import InputError, suggest

__all__ = ["HParams"]

# name=value, name=[value, value] or name[index]=value, up to the next comma.
_ASSIGNMENT = re.compile(
    r"\s*([A-Za-z][\w.]*)(?:\[\s*(\d+)\s*\])?\s*=\s*(?:\[([^\]]*)\]|([^,\[]*))\s*(?:,|$)"
)
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


class HParams:
    """Hyperparameters as attributes: `HParams(rate=0.1).rate` is 0.1."""

    def __init__(self, hparam_def: None = None, model_structure: Any = None, **values: Any) -> None:
        self._types: dict[str, tuple[type, bool]] = {}  # A value's type, and whether it is a list.
        self._model_structure = model_structure
        for name, value in values.items():
            self.add_hparam(name, value)

    def add_hparam(self, name: str, value: Any) -> None:
        if getattr(self, name, None) is not None:
            raise InputError(f"the name {name!r} is taken.", "To change it, call set_hparam.")
        is_list = isinstance(value, (list, tuple))
        if is_list and not value:
            raise InputError(f"{name!r} is an empty list, so it has no type.", "Give it a value.")
        self._types[name] = type(value[0] if is_list else value), is_list
        setattr(self, name, value)

    def set_hparam(self, name: str, value: Any) -> None:
        kind, is_list = self._type_of(name)
        if is_list != isinstance(value, (list, tuple)):
            raise InputError(
                f"{name!r} takes {'a list' if is_list else 'one value'}, not {value!r}."
            )
        values = [_cast(name, kind, each) for each in (value if is_list else [value])]
        setattr(self, name, values if is_list else values[0])

    def del_hparam(self, name: str) -> None:
        if self._types.pop(name, None):
            delattr(self, name)

    def parse(self, values: str) -> HParams:
        """Set values from a text like `rate=0.1,layers=[64,32],sizes[0]=8`, and return `self`."""
        rest, assigned = values.strip(), set()
        while rest:
            if not (match := _ASSIGNMENT.match(rest)):
                raise InputError(f"cannot read {rest!r}.", "Write name=value, or name=[1,2].")
            # `items` is the text within a list's brackets, and `single` a value without brackets.
            (name, index, items, single), rest = match.groups(), rest[match.end() :]
            if (name, index) in assigned:
                raise InputError(f"{name!r} is given twice.", "Give it once.")
            assigned.add((name, index))
            kind, _ = self._type_of(name)
            if items is not None:
                value: Any = [_parsed(name, kind, each) for each in re.findall(r"[^,\s]+", items)]
            elif index is not None:
                value = list(getattr(self, name))
                if int(index) >= len(value):
                    raise InputError(
                        f"{name!r} has no item {index}.", f"Give the whole list, as {name}=[1,2]."
                    )
                value[int(index)] = _parsed(name, kind, single)
            else:
                value = _parsed(name, kind, single)
            self.set_hparam(name, value)
        return self

    def override_from_dict(self, values_dict: Mapping[str, Any]) -> HParams:
        for name, value in values_dict.items():
            self.set_hparam(name, value)
        return self

    def set_from_map(self, values_map: Mapping[str, Any]) -> HParams:
        return self.override_from_dict(values_map)

    def parse_json(self, values_json: str) -> HParams:
        return self.override_from_dict(json.loads(values_json))

    def to_json(self, **options: Any) -> str:
        return json.dumps(self.values(), **options)

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._types}

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key) if key in self._types else default

    def get_model_structure(self) -> Any:
        return self._model_structure

    def set_model_structure(self, model_structure: Any) -> None:
        self._model_structure = model_structure

    def __contains__(self, key: str) -> bool:
        return key in self._types

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in sorted(self.values().items()))

    def __repr__(self) -> str:
        return f"HParams({sorted(self.values().items())})"

    def _type_of(self, name: str) -> tuple[type, bool]:
        if name not in self._types:
            raise InputError(f"there is no hyperparameter {name!r}.", suggest(name, self._types))
        return self._types[name]


def _cast(name: str, kind: type, value: Any) -> Any:
    """Return a value as the type `kind`, or raise if the hyperparameter `name` cannot hold it.

    A whole number may become a float, but a float never an integer, and a bool is not taken for a
    number. A name whose first value was None takes anything.
    """
    if kind is type(None) or (
        isinstance(value, kind) and isinstance(value, bool) == (kind is bool)
    ):
        return value
    wanted = numbers.Integral if issubclass(kind, numbers.Integral) else numbers.Real
    is_number = issubclass(kind, numbers.Real) and kind is not bool
    if is_number and isinstance(value, wanted) and not isinstance(value, bool):
        return kind(value)
    raise InputError(f"{name!r} is of the type {kind.__name__}, and cannot hold {value!r}.")


def _parsed(name: str, kind: type, text: str) -> Any:
    try:
        return _TRUTHS[text.strip().lower()] if kind is bool else kind(text.strip())
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{name!r} is of the type {kind.__name__}, and cannot hold {text!r}."
        ) from None
