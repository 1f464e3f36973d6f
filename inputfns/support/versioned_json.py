"""Reads the JSON records that the library stores, each of which names its format's version.

The version is checked before the other fields. So a record from a newer release, whose fields may
differ, is reported as newer and not as damaged.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from types import UnionType
from typing import Any, TypeAlias

from inputfns.errors import InputError

JsonObject: TypeAlias = dict[str, Any]


def parse_record(
    text: str | bytes,
    where: str,
    *,
    newest: int,
    remedy: str,
    version_key: str = "version",
    fields: Mapping[str, type | UnionType] | None = None,
) -> JsonObject:
    """Return the record, if this release knows its version and it has `fields` of these types.

    `where` names its file, and `remedy` says what to do if that is damaged.
    """
    try:
        record = json.loads(text)
    except ValueError as error:
        raise damaged(where, remedy) from error
    require_fields(record, {version_key: int}, where, remedy)
    if record[version_key] > newest:
        raise InputError(
            f"{where} was written by a newer inputfns.", "Upgrade to read it.", path=where
        )
    require_fields(record, fields or {}, where, remedy)
    return record


def require_fields(
    record: object, fields: Mapping[str, type | UnionType], where: str, remedy: str
) -> None:
    """Raise that `where` is damaged, unless the record is a dict with `fields` of these types."""
    if not isinstance(record, dict) or not all(
        name in record and isinstance(record[name], kind) for name, kind in fields.items()
    ):
        raise damaged(where, remedy)


def damaged(where: str, remedy: str) -> InputError:
    return InputError(f"{where} is damaged.", remedy, path=where)
