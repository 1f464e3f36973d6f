"""What `InputFn.describe` returns, and how it is shown.

It is plain data, which `coverage.py` fills in. It prints as text, and a notebook shows it as HTML.
"""

from __future__ import annotations

import dataclasses
import html
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

_WIDTH = 100


class TensorInfo(NamedTuple):
    """One tensor of a batch. A size that varies is None."""

    name: str
    role: str
    dtype: str
    shape: tuple[int | None, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """An input's tensors, and how much of its data some steps cover.

    Rows are counted over all shards. A number is None where it has no end or cannot be known
    without reading the data. For a mix, only `steps`, `rows_seen` and `epochs` are given.

    Attributes:
        summary: The answer to "will training use all my data?".
        details: The reasons, by topic.
        columns: The name, role, dtype and shape of each tensor.
        steps: The steps that will be taken: fewer than were asked for if the data ends first.
        rows_seen: The rows in those steps. A row counts each time it comes; filler does not.
        epochs: `rows_seen` in units of the whole data. For a mix, the passes over its first input.
        rows_never_reached: Rows that are in none of the steps. None if only a bound is known.
        rows_dropped: Rows that `remainder="drop"` skips, summed over the epochs that end.
        rows_excluded: Rows that a split, the filters or dropped nulls keep out of every epoch.
        filler: Rows of weight 0 that `remainder="pad"` adds.
    """

    summary: str
    details: Mapping[str, str]
    columns: Sequence[TensorInfo]
    steps: int | None = None
    rows_seen: int | None = None
    epochs: float | None = None
    rows_never_reached: int | None = None
    rows_dropped: int | None = None
    rows_excluded: int | None = None
    filler: int | None = None

    def _column_table(self) -> list[tuple[str, ...]]:
        rows = [(*column[:3], str(list(column.shape))) for column in self.columns]
        return [("Column", "Role", "Type", "Shape"), *rows]

    def __repr__(self) -> str:
        lines = [textwrap.fill(self.summary, _WIDTH), ""]
        indent = max(map(len, self.details)) + 2
        for topic, text in self.details.items():
            first, rest = topic.ljust(indent), " " * indent
            lines.append(textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=rest))
        table = self._column_table()
        widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
        rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([*lines, "", *rows])

    def _repr_html_(self) -> str:
        head, *columns = self._column_table()
        details = "".join(
            f"<tr>{_cells('th', [topic])}{_cells('td', [text])}</tr>"
            for topic, text in self.details.items()
        )
        body = "".join(f"<tr>{_cells('td', column)}</tr>" for column in columns)
        return (
            f"<div><p><strong>{html.escape(self.summary)}</strong></p><table>{details}</table>"
            f"<table><thead><tr>{_cells('th', head)}</tr></thead>"
            f"<tbody>{body}</tbody></table></div>"
        )


def _cells(tag: str, texts: Iterable[str]) -> str:
    return "".join(f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>' for text in texts)
