"""A Hugging Face `Dataset`. Its rows are read where they lie, through its own selection.

Slicing the `Dataset` itself, and not its files, respects whatever was selected, filtered or
shuffled in it. A piece is a stretch of rows of about `PIECE_BYTES`. The library `datasets` is never
imported here.
"""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.sources import schemas
from inputfns.sources.arrow.batches import sampled_digest
from inputfns.sources.base import BaseSource, Chunks, with_locations
from inputfns.sources.slices import PIECE_BYTES
from inputfns.storage.file import File

if TYPE_CHECKING:
    from datasets import Dataset

_CACHE = re.compile(r"(.*/)?cache-[0-9a-f]{16}[^/]*\.arrow")
_MEDIA = pa.struct({"bytes": pa.binary(), "path": pa.string()})  # how images and audio are stored


def refuse_mixed_files(files: Sequence[File]) -> None:
    """Raise if the files seem to be a saved data set's, and more than the rows of one split.

    Its folder may also hold the cache files of `map`, or the folders of several splits. A cache
    file is always refused, and several splits only if the files were found by listing a folder.
    """
    for file in files:
        if _CACHE.fullmatch(file.path):
            raise InputError(
                f"{file.name} is a cache of Hugging Face's datasets, so rows would repeat.",
                "Pass datasets.load_from_disk(path), or the Dataset itself.",
                path=file.name,
            )
    folders = {posixpath.dirname(file.path): file for file in files if file.in_folder}
    # Splits can be mixed only if there is a second folder, and one look at its parent is enough.
    for folder, file in itertools.islice(folders.items(), 1, 2):
        marker = f"{posixpath.dirname(folder)}/dataset_dict.json"
        if file.filesystem.get_file_info(marker).is_file:
            raise InputError(
                f"{file.name} is of a saved DatasetDict, whose splits would be mixed.",
                "Pass the folder of one split.",
                path=file.name,
            )


class HuggingFaceSource(BaseSource):
    """The rows of one `Dataset`, cut into pieces of `_step` rows. The last may be shorter."""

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
        # The shape of each feature that is an array of one fixed shape.
        self._shapes = {
            name: feature.shape
            for name, feature in dataset.features.items()
            if None not in getattr(feature, "shape", [None])
        }
        sample, rows = self._completed(self._dataset[:1]), len(dataset)
        self.problems = {
            name: InputError(
                f"column {name!r} holds the paths of files, and not their bytes.",
                "Pass the Dataset to indexed_input_fn, which decodes them, or leave the column out "
                "with columns=[...].",
            )
            for name, column in zip(sample.column_names, sample.columns, strict=True)
            if column.type == _MEDIA and pc.struct_field(column, "bytes").null_count
        }
        self.schema = schemas.without_index(schemas.takeable_schema(sample.schema))
        stored = dataset.data
        # The rows of a piece.
        self._step = max(int(PIECE_BYTES * stored.num_rows / max(stored.nbytes, 1)), 1)
        self.piece_rows = [min(self._step, rows - start) for start in range(0, rows, self._step)]

    def _table(self, piece: int, start: int, rows: int) -> pa.Table:
        """Return at most so many rows of a piece, from its row `start` on."""
        first = piece * self._step
        return self._dataset[first + start : first + min(start + rows, self.piece_rows[piece])]

    def _completed(self, table: pa.Table) -> pa.Table:
        """Return the table with arrays in their fixed shapes, and "" for an image's missing path.

        The library stores an array of the shape (2, 3) as lists of lists of any length. It is cast
        to lists of 2 lists of 3, so that the schema shows the shape.
        """
        for index, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
            if name in self._shapes:
                kind = column.type.storage_type
                column = pa.chunked_array([each.storage for each in column.chunks], kind)
                while pa.types.is_list(kind):
                    kind = kind.value_type
                for size in reversed(self._shapes[name]):
                    kind = pa.list_(kind, size)
                table = table.set_column(index, name, column.cast(kind))
            elif column.type == _MEDIA:
                content, path = column.combine_chunks().flatten()
                filled = pa.StructArray.from_arrays([content, path.fill_null("")], fields=_MEDIA)
                table = table.set_column(index, name, filled)
        return table.combine_chunks()

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        for chunk_start in range(start, self.piece_rows[piece], chunk_rows):
            table = self._completed(self._table(piece, chunk_start, chunk_rows).select(columns))
            batches = map(schemas.takeable_batch, table.to_batches())
            yield from with_locations(batches, self.name, piece * self._step + chunk_start, 0)

    def fingerprint(self) -> dict[str, str]:
        digest = sampled_digest(self.piece_rows, lambda piece: self._table(piece, 0, 4))
        return {self.name: digest}
