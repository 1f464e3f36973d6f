"""Writes an entry's index as JSON, and reads it back.

A pickle could run any code when it is loaded. Here only classes that are marked `@storable` can be
made, and only by setting their attributes. A value that JSON lacks becomes a list that begins with
the name of its kind: `(1, {2})` is written as `["tuple", 1, ["set", 2]]`.
"""

from __future__ import annotations

import base64
import collections
import json
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError

C = TypeVar("C", bound=type)

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"dict": dict, "Counter": collections.Counter}
_classes: dict[str, Any] = {}


def storable(kind: C) -> C:
    """Allow a class in an index. Its instances must hold nothing but such data."""
    _classes[kind.__name__] = kind
    return kind


def dumps(value: object) -> bytes:
    return json.dumps(_plain(value), separators=(",", ":")).encode()


def loads(text: bytes) -> Any:
    return _restored(json.loads(text))


def _plain(value: Any) -> object:
    """Return the value as JSON data, in which every list begins with the name of its kind."""
    value = value.item() if isinstance(value, np.generic) else value
    kind = type(value).__name__
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, pa.Schema):
        return ["schema", _plain(value.serialize().to_pybytes())]
    if isinstance(value, InputError):
        return ["error", value.problem, value.remedy]
    if kind in _MAPPINGS:
        return [kind, *([_plain(key), _plain(each)] for key, each in value.items())]
    if isinstance(value, (set, frozenset)):  # Sorted, so that equal sets give equal text.
        return [kind, *sorted(map(_plain, value), key=repr)]
    if kind in _SEQUENCES or (kind in _classes and isinstance(value, tuple)):
        return [kind, *map(_plain, value)]
    if kind in _classes:
        return [kind, _plain(vars(value))]
    raise TypeError(f"{kind} is not marked as storable.")


def _restored(plain: Any) -> Any:
    """Undo `_plain`. An instance that is no tuple is made without calling its `__init__`."""
    if not isinstance(plain, list):
        return plain
    kind, *parts = plain
    if kind == "bytes":
        return base64.b64decode(parts[0])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({_restored(key): _restored(each) for key, each in parts})
    values = list(map(_restored, parts))
    if kind == "schema":
        return pa.ipc.read_schema(pa.py_buffer(values[0]))
    if kind == "error":
        return InputError(*values)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](values)
    if issubclass(_classes[kind], tuple):
        return _classes[kind](*values)
    instance = object.__new__(_classes[kind])
    vars(instance).update(values[0])
    return instance
