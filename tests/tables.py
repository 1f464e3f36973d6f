"""Reads tables without TensorFlow, and says in plain Python what they should give."""

import threading

import numpy as np
import pyarrow as pa

from inputfns.pipeline.assembly import assembled
from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.feeds.table import TableFeed
from inputfns.pipeline.options import Options
from inputfns.sources.memory import ColumnsSource
from inputfns.sources.parquet.source import ParquetSource

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def pipeline_of(data, filesystem=None, **options):
    """`data` is a dict of columns, or Parquet paths."""
    in_memory = isinstance(data, dict)
    source = ColumnsSource(data, "the table") if in_memory else ParquetSource(data, filesystem)
    return Pipeline(assembled(TableFeed(source, Options(**options))))


def values_of(pipeline, **run):
    """Return a pass as lists by dotted name."""
    result = {field.name: [] for field in pipeline.layout.fields}
    for block in pipeline.blocks(Assignment(**run), 0, threading.Event()):
        for values, column in zip(result.values(), block.columns, strict=True):
            values += column.tolist()
    return result


def read(data, filesystem=None, **options):
    return values_of(pipeline_of(data, filesystem, **options))


def by_leaf(nest, prefix=""):
    """Flatten nested dicts to one dict by dotted name."""
    if not isinstance(nest, dict):
        return {prefix[:-1]: nest}
    return {k: v for key in nest for k, v in by_leaf(nest[key], f"{prefix}{key}.").items()}


def is_text(kind):
    return any(word in str(kind) for word in ("string", "binary"))


def leaf_types(name, kind):
    if pa.types.is_struct(kind):
        parts = [leaf_types(f"{name}.{field.name}", field.type) for field in kind]
    elif pa.types.is_map(kind):
        parts = [leaf_types(f"{name}.keys", kind.key_type)]
        parts += [leaf_types(f"{name}.values", kind.item_type)]
    else:
        return leaf_types(name, kind.value_type) if hasattr(kind, "value_type") else {name: kind}
    return {key: each for part in parts for key, each in part.items()}


def fills_for(schema):
    kinds = {k: v for field in schema for k, v in leaf_types(field.name, field.type).items()}
    return {name: "?" if is_text(kind) else 1 for name, kind in kinds.items()}


def expected(table):
    """Return the values by dotted name under `fills_for`, and the rows that hold a null."""
    values, with_null = {}, set()
    for field, column in zip(table.schema, table.columns, strict=True):
        values.update({name: [] for name in leaf_types(field.name, field.type)})
        for row, scalar in enumerate(column):
            nulls = []
            for name, value in _cell(field.name, field.type, scalar, nulls).items():
                values[name].append(value)
            with_null.update([row] if nulls else [])
    return values, with_null


def _cell(name, kind, scalar, nulls):
    if scalar is not None and not scalar.is_valid:
        nulls.append(name)
        scalar = None
    if pa.types.is_dictionary(kind):
        return _cell(name, kind.value_type, None if scalar is None else scalar.value, nulls)
    if pa.types.is_struct(kind):
        children = [(f, None if scalar is None else scalar[f.name]) for f in kind]
        cells = [_cell(f"{name}.{f.name}", f.type, child, nulls) for f, child in children]
        return {key: value for cell in cells for key, value in cell.items()}
    if not pa.types.is_nested(kind):
        return {name: (b"?" if is_text(kind) else 1) if scalar is None else _plain(scalar)}
    items = [None] * getattr(kind, "list_size", 0) if scalar is None else scalar.values
    if pa.types.is_map(kind):
        cells = [
            _cell(f"{name}.keys", kind.key_type, pair[0], nulls)
            | _cell(f"{name}.values", kind.item_type, pair[1], nulls)
            for pair in items
        ]
    else:
        cells = [_cell(name, kind.value_type, item, nulls) for item in items]
    return {key: [cell[key] for cell in cells] for key in leaf_types(name, kind)}


def _plain(scalar):
    if pa.types.is_date32(scalar.type):
        return scalar.value * 86_400 * 10**6
    if pa.types.is_temporal(scalar.type):
        return scalar.value * 10**6 // PER_SECOND[getattr(scalar.type, "unit", "ms")]
    value = scalar.as_py()
    if pa.types.is_decimal(scalar.type) or isinstance(value, np.floating):
        return float(value)
    return value.encode() if isinstance(value, str) else value
