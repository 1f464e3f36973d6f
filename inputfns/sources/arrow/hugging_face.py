"""A Hugging Face `Dataset`. Its rows are read where they lie, through its own selection."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.sources import schemas
from inputfns.sources.arrow.batches import sampled_digest
from inputfns.sources.base import BaseSource, Chunks, with_locations
from inputfns.sources.scratch import PIECE_BYTES

if TYPE_CHECKING:
    from datasets import Dataset


class HuggingFaceSource(BaseSource):
    name = "the Hugging Face data set"

    def __init__(self, dataset: Dataset) -> None:
        if isinstance(dataset, Mapping):
            raise ArgumentTypeError(
                f"this {type(dataset).__name__} holds the splits {listed(dataset)}.",
                f"Pass one of them, such as data[{str(next(iter(dataset), 'train'))!r}].",
            )
        if not hasattr(dataset, "select"):
            raise ArgumentTypeError(
                "an IterableDataset cannot be counted.",
                "Load it without streaming, or pass lambda: iter(data) to generator_input_fn.",
            )
        form = dataset.format
        if form["type"] == "custom":
            raise InputError(
                "this Dataset has a transform, which its stored columns lack.",
                "Pass it to indexed_input_fn, or read what is stored with data.with_format(None).",
            )
        shown = None if form["output_all_columns"] else form["columns"]
        self._dataset = dataset.with_format("arrow", columns=shown)
        sample, rows = self._dataset[:1], len(dataset)
        self.schema = schemas.without_index(schemas.takeable_schema(sample.schema))
        stored = dataset.data
        self._step = max(int(PIECE_BYTES * stored.num_rows / max(stored.nbytes, 1)), 1)
        self.piece_rows = [min(self._step, rows - start) for start in range(0, rows, self._step)]

    def _table(self, piece: int, start: int, rows: int) -> pa.Table:
        first = piece * self._step
        return self._dataset[first + start : first + min(start + rows, self.piece_rows[piece])]

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        for at in range(start, self.piece_rows[piece], chunk_rows):
            table = self._table(piece, at, chunk_rows).select(columns).combine_chunks()
            batches = map(schemas.takeable_batch, table.to_batches())
            yield from with_locations(batches, self.name, piece * self._step + at, 0)

    def fingerprint(self) -> dict[str, str]:
        digest = sampled_digest(self.piece_rows, lambda piece: self._table(piece, 0, 4))
        return {self.name: digest}
