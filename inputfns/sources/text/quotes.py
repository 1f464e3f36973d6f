"""What the quotes in a block of delimited text say about its cells, which have lost them.

Arrow's parser removes the quotes, but two decisions about a column of text need them. Spaces inside
quotes are kept, while other cells are trimmed. And a bare NA among quoted cells is R's missing
value, and not the text "NA".
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from inputfns.sources.text import records
from inputfns.sources.text.dialect import Dialect
from inputfns.sources.text.type_inference import TRIMMED, trimmed


class BlockQuotes:
    """Answers questions about which cells of one block were quoted.

    Finding those cells takes a second parse, so that is done only once an answer depends on it.
    """

    def __init__(
        self, names: Sequence[str], columns: Sequence[pa.Array], text: bytes, dialect: Dialect
    ) -> None:
        self._names, self._cells = names, dict(zip(names, columns, strict=True))
        self._text, self._dialect = text, dialect

    @functools.cached_property
    def _is_quoted(self) -> dict[str, pa.Array]:
        """For each column, which of its cells were quoted. It is empty if no cell was."""
        found = records.quoted_cells(self._text, self._dialect) or ()
        return dict(zip(self._names, found, strict=False))

    def bare_na_row(self, name: str) -> int | None:
        """Return the row of a column's first bare NA, if all its other cells are quoted or empty.

        That is how R writes missing text. The cells `"a"`, `NA`, `"b"` give 1. The cells `a`, `NA`,
        `"b"` give None, and so does a column with no quoted cell.
        """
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
        """Return the columns in which trimming must spare quoted cells, with the others trimmed.

        Those are the named columns that trimming would change, in a block that has quoted cells.
        They come in the type `TRIMMED`, so that they are not trimmed again.
        """
        found, quote = {}, self._dialect.quoting.quote.encode()
        for name in names if quote and quote in self._text else ():
            cells = self._cells[name]
            if not (plain := trimmed(cells)).equals(cells) and name in self._is_quoted:
                found[name] = pc.if_else(self._is_quoted[name], cells, plain).cast(TRIMMED)
        return found
