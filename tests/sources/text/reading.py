"""Reads text sources without TensorFlow."""

from inputfns.sources.base import require_columns, scan
from inputfns.sources.text.csv import CsvFormat
from inputfns.sources.text.json import JsonFormat
from inputfns.sources.text.source import TextSource


def csv_source(paths, filesystem=None, dtypes=None, **options):
    return TextSource(CsvFormat(**options), paths, filesystem, dtypes)


def json_source(paths, dtypes=None, **options):
    return TextSource(JsonFormat(**options), paths, dtypes=dtypes)


def values(source, columns=None):
    columns = columns or source.schema.names
    require_columns(source, columns)
    batches = [batch for _, batch in scan(source, columns)]
    return {name: [v for batch in batches for v in batch[name].to_pylist()] for name in columns}


def saved(folder, content, name="data"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
