"""What the quotes in a block of delimited text say about its cells, which have lost them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from inputfns.sources.text import records
from inputfns.sources.text.dialect import Dialect
from inputfns.sources.text.type_inference import TRIMMED, trimmed


class BlockQuotes:
    """Finding the quoted cells takes a second parse, so that is done only where it matters."""

    def __init__(
        self, names: Sequence[str], columns: Sequence[pa.Array], text: bytes, dialect: Dialect
    ) -> None:
        self._names, self._cells = names, dict(zip(names, columns, strict=True))
        self._text, self._dialect = text, dialect

    @functools.cached_property
    def _is_quoted(self) -> dict[str, pa.Array]:
        found = records.quoted_cells(self._text, self._dialect) or ()
        return dict(zip(self._names, found, strict=False))

    def bare_na_row(self, name: str) -> int | None:
        """Return the first NA, if only those lack quotes. That is how R writes missing text."""
        cells = self._cells[name]
        is_na = pc.equal(cells, "NA")
        if not is_na.true_count or name not in self._is_quoted:
            return None
        is_quoted = self._is_quoted[name]
        is_bare_na = pc.and_not(is_na, is_quoted)
        bare = len(cells) - cells.null_count - is_quoted.true_count
        is_from_r = is_quoted.true_count and 0 < is_bare_na.true_count == bare
        return pc.index(is_bare_na, True).as_py() if is_from_r else None

    def trimmed_outside(self, names: Iterable[str]) -> dict[str, pa.Array]:
        """Return those columns that may have quoted spaces, with only their other cells trimmed."""
        found, quote = {}, self._dialect.quoting.quote.encode()
        for name in names if quote and quote in self._text else ():
            cells = self._cells[name]
            if not (plain := trimmed(cells)).equals(cells) and name in self._is_quoted:
                found[name] = pc.if_else(self._is_quoted[name], cells, plain).cast(TRIMMED)
        return found
