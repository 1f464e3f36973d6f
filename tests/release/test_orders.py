"""The same data, options and seed must give the same batches in every version of the library.

A run that resumes at a saved step relies on this. So each case below is read for two epochs, and a
digest of its batches is compared with the one in orders.json, which commit 6ae3d8a gave.

A digest that differs means that the library has changed an order. Mend the library, and do not
record the digest again. To print the digests of today's code, for example after adding a case, run
this in the root of the repository:

    python -m tests.release.test_orders

The name of a case says how commit 6ae3d8a shuffled it. No test checks that, because only the order
is promised, and not the way in which it is made. The data and the budgets are far from the sizes at
which another kind of shuffle is chosen, so the version of pyarrow that writes a file has no effect.
"""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather

import inputfns as ifn
from tests.helpers import write, write_examples

RECORDED = Path(__file__).with_name("orders.json")

# Both counts are prime, so no batch size, number of shards or number of lanes divides them.
ROWS, FEW_ROWS = 42_013, 3001

DEFAULTS = {"batch_size": 600, "num_epochs": 2, "shuffle": True, "seed": 7}
WORDS = ifn.Vocabulary(["w3", "w1", "w40"])


def numbers(rows=ROWS, first_id=0):
    """Return a table whose rows take 24 bytes each."""
    ids = np.arange(first_id, first_id + rows)
    return pa.table({"id": ids, "user": ids // 7, "x": ids * 37 % 101 / 4})


def with_words(table):
    return table.append_column("word", pa.array([f"w{row % 50}" for row in range(len(table))]))


def with_nulls(table):
    is_null = np.arange(len(table)) % 11 == 3
    return table.set_column(2, "x", pa.array(table["x"].to_numpy(), mask=is_null))


def with_lists(table):
    lists = [[row] * (row * 7 % 6) for row in range(len(table))]
    return table.append_column("clicks", pa.array(lists, pa.list_(pa.int64())))


def text_that_grows():
    """Return rows whose text is short at the start of each 1,000, where its size is sampled."""
    rows = 8000
    texts = ["short" if row % 1000 < 300 else "long" * 800 for row in range(rows)]
    return pa.table({"id": np.arange(rows), "text": texts})


def write_files(folder):
    """Write every file that a case reads."""

    def write_parquet(name, table, group_rows, **options):
        # Numbers have no dictionary, so that their size in the file is the same for every writer.
        write(folder / f"{name}.parquet", table, group_rows, use_dictionary=["word"], **options)

    write_parquet("small_groups", numbers(), 150)
    write_parquet("groups", numbers(), 1500)
    write_parquet("one_group", numbers(), ROWS)
    write_parquet("other_ids", numbers(FEW_ROWS, first_id=100_000), 500)
    write_parquet("words", with_words(numbers()), 1500)
    write_parquet("words_in_one_group", with_words(numbers()), ROWS)
    write_parquet("nulls", with_nulls(numbers()), 1500)
    write_parquet("lists", with_lists(numbers(FEW_ROWS)), 500)
    write_parquet("many_rows", pa.table({"id": np.arange(2_200_013, dtype=np.int32)}), 10_000)
    # This encoding stores a repeated text in a few bytes, so the footer does not tell its size.
    encoding = {"text": "DELTA_BYTE_ARRAY"}
    write_parquet("text_that_grows", text_that_grows(), 1000, column_encoding=encoding)

    feather.write_feather(numbers(), folder / "numbers.feather", "uncompressed", chunksize=1500)

    records = with_words(numbers(FEW_ROWS)).to_pylist()
    for number, part in enumerate([records[:1000], records[1000:1700], records[1700:]]):
        lines = [",".join(map(str, record.values())) for record in part]
        (folder / f"part-{number}.csv").write_text("\n".join(["id,user,x,word", *lines, ""]))
        (folder / f"part-{number}.jsonl").write_text("\n".join([*map(json.dumps, part), ""]))
        write_examples(folder / f"part-{number}.tfrecord", part)
    write_examples(folder / "all.tfrecord.gz", records, "GZIP")
    texts = [
        {"id": row, **{name: f"{name}{row % 13}" for name in "abcde"}} for row in range(FEW_ROWS)
    ]
    write_examples(folder / "texts.tfrecord", texts)


# A source is a function from the folder of files, and options, to an input_fn.


def files(factory, pattern):
    return lambda folder, **options: factory(str(folder / pattern), **options)


def parquet(name):
    return files(ifn.parquet_input_fn, f"{name}.parquet")


def arrays(folder, rows=ROWS, **options):
    table = numbers(rows)
    columns = {name: table[name].to_numpy() for name in table.column_names}
    return ifn.numpy_input_fn(columns, **options)


def data_frame(folder, **options):
    return ifn.pandas_input_fn(with_words(numbers(FEW_ROWS)).to_pandas(), **options)


def indexed(folder, **options):
    return ifn.indexed_input_fn(numbers(FEW_ROWS).to_pylist(), **options)


def generator(folder, **options):
    examples = with_words(numbers(FEW_ROWS)).to_pylist()
    return ifn.generator_input_fn(lambda: (example for example in examples), **options)


def generator_of_lists(folder, **options):
    def examples():
        for row in range(FEW_ROWS):
            yield {"id": row, "clicks": np.full(row * 7 % 6 + 1, row)}

    return ifn.generator_input_fn(examples, **options)


def arrow_stream(folder, **options):
    return ifn.arrow_input_fn(with_words(numbers()).to_reader(1500), **options)


def shards(folder, **options):
    return ifn.shards_input_fn(ifn.shards.Shards.from_pandas(numbers().to_pandas(), 9), **options)


def mixed(folder, **options):
    inputs = [parquet(name)(folder, **options) for name in ("groups", "other_ids")]
    return ifn.mix(inputs, [7, 3])


def split(source, by):
    return lambda folder, **options: source(folder, **options).split([0.7, 0.3], by=by, seed=3)[0]


def add_random_numbers(columns, rng):
    # NumPy promises the same raw numbers in every release, which it does not for rng.integers.
    return columns | {"draw": (rng.bit_generator.random_raw(len(columns["id"])) >> 1).astype(int)}


def with_random_map(source):
    return lambda folder, **options: source(folder, **options).map(add_random_numbers)


GROUPS, SMALL_GROUPS, ONE_GROUP = map(parquet, ["groups", "small_groups", "one_group"])
TEXT_THAT_GROWS = parquet("text_that_grows")
CSV, JSON = files(ifn.csv_input_fn, "*.csv"), files(ifn.json_input_fn, "*.jsonl")
FEATHER = files(ifn.arrow_input_fn, "numbers.feather")
TFRECORD = files(ifn.tfrecord_input_fn, "part-*.tfrecord")
TFRECORD_GZIP = files(ifn.tfrecord_input_fn, "all.tfrecord.gz")
TFRECORD_OF_TEXTS = files(ifn.tfrecord_input_fn, "texts.tfrecord")

# Each budget is between a half and four fifths of the data that it is used with. A lower one would
# only make more windows, and slower tests.
SMALL = {"memory_budget": 560_000}  # for ROWS rows of numbers
SMALL_FOR_TEXT = {"memory_budget": 1_000_000}  # for ROWS rows with words
TINY = {"memory_budget": 64_000}  # for FEW_ROWS rows
LAST_OF_THREE = {"shard": (2, 3)}

# Each case is a source, and the options that it adds to DEFAULTS.
CASES = {
    # Full permutations.
    "full: Parquet": (GROUPS, {}),
    "full: Parquet with text": (parquet("words"), {}),
    "full: another seed": (GROUPS, {"seed": 8}),
    "full: one shard of three": (GROUPS, LAST_OF_THREE),
    "full: arrays": (arrays, {}),
    "full: arrays of over 65,536 rows": (arrays, {"rows": 70_001}),
    "full: a DataFrame": (data_frame, {}),
    "full: indexed examples": (indexed, {}),
    "full: indexed examples beyond the budget, sharded": (
        indexed,
        {"memory_budget": 40_000} | LAST_OF_THREE,
    ),
    # The kinds of window.
    "windows: whole row groups on one track": (SMALL_GROUPS, SMALL),
    "windows: whole row groups on one track, sharded": (SMALL_GROUPS, SMALL | LAST_OF_THREE),
    "windows: tracks that stay open": (GROUPS, SMALL),
    "windows: tracks that stay open, with text": (parquet("words"), SMALL_FOR_TEXT),
    "windows: tracks that stay open, sharded": (GROUPS, SMALL | LAST_OF_THREE),
    "windows: tracks from scratch space": (ONE_GROUP, SMALL),
    "windows: tracks from scratch space, with text": (
        parquet("words_in_one_group"),
        SMALL_FOR_TEXT,
    ),
    "windows: tracks from scratch space, sharded": (ONE_GROUP, SMALL | LAST_OF_THREE),
    "windows: few tracks, since disk_budget is 0": (ONE_GROUP, SMALL | {"disk_budget": 0}),
    "windows: over 524,288 rows, permuted in pools": (
        parquet("many_rows"),
        {"memory_budget": 6_600_000, "batch_size": 50_000},
    ),
    # Rows that turn out far larger than planned.
    "oversized: windows, sharded": (TEXT_THAT_GROWS, {"memory_budget": 128_000} | LAST_OF_THREE),
    "oversized: windows without scratch space, from a start step": (
        TEXT_THAT_GROWS,
        {"memory_budget": 128_000, "disk_budget": 0, "start_step": 7} | LAST_OF_THREE,
    ),
    "oversized: a full permutation": (TEXT_THAT_GROWS, {"memory_budget": 4 << 20}),
    "oversized: a full permutation, sharded, from a start step": (
        TEXT_THAT_GROWS,
        {"memory_budget": 4 << 20, "start_step": 2} | LAST_OF_THREE,
    ),
    # No shuffle.
    "unshuffled: the first shard of three": (GROUPS, {"shuffle": False, "shard": (0, 3)}),
    "unshuffled: the last shard of three": (GROUPS, {"shuffle": False} | LAST_OF_THREE),
    "unshuffled: a shard in windows": (GROUPS, {"shuffle": False} | SMALL | LAST_OF_THREE),
    "unshuffled: four lanes": (GROUPS, {"shuffle": False, "lanes": 4}),
    # Generators.
    "generator: shuffled": (generator, {"queue_capacity": 200}),
    "generator: the budget limits the pool": (generator, TINY),
    "generator: unshuffled and sharded": (generator, {"shuffle": False} | LAST_OF_THREE),
    "generator: sharded, carried, from a start step": (
        generator,
        {"batch_size": 50, "remainder": "carry", "start_step": 9} | LAST_OF_THREE,
    ),
    "generator: a map with rng on lanes": (with_random_map(generator), {"lanes": 4}),
    "generator: buckets": (generator_of_lists, {"bucket_by": "clicks", "batch_size": 20}),
    # TFRecord files that fit the budget are shuffled in another way once there are several lanes.
    "TFRecord: each shard permutes its share": (TFRECORD, LAST_OF_THREE),
    "TFRecord: each lane permutes its share": (TFRECORD, {"lanes": 4}),
}

# Each of these is read twice: under the default budget, which it fits, and in windows under the
# budget at the end of its entry.
IN_BOTH_WAYS = {
    "four lanes on one worker": (GROUPS, {"lanes": 4}, SMALL),
    "six lanes on three workers": (GROUPS, {"lanes": 6} | LAST_OF_THREE, SMALL),
    "remainder keep": (GROUPS, {"remainder": "keep"} | LAST_OF_THREE, SMALL),
    "remainder drop": (GROUPS, {"remainder": "drop"} | LAST_OF_THREE, SMALL),
    "remainder pad": (GROUPS, {"remainder": "pad"} | LAST_OF_THREE, SMALL),
    "remainder carry": (GROUPS, {"remainder": "carry"} | LAST_OF_THREE, SMALL),
    "a start step in the first epoch": (GROUPS, {"start_step": 23}, SMALL),
    "a start step in the second epoch": (ONE_GROUP, {"start_step": 90, "lanes": 2}, SMALL),
    "a mix": (mixed, {}, SMALL),
    "a mix on lanes, sharded": (mixed, {"lanes": 6} | LAST_OF_THREE, SMALL),
    "buckets": (
        parquet("lists"),
        {"bucket_by": "clicks", "batch_size": 20},
        {"memory_budget": 110_000},
    ),
    "filters": (GROUPS, {"filters": [("x", ">", 5)]}, SMALL),
    "dropped nulls": (parquet("nulls"), {"nulls": "drop"}, SMALL),
    "a split at random": (split(GROUPS, by=None), {}, SMALL),
    "a split by a column": (split(GROUPS, by="user"), {}, SMALL),
    "encoded text": (parquet("words"), {"encode": {"word": WORDS}}, SMALL_FOR_TEXT),
    "a map with rng": (with_random_map(GROUPS), {"lanes": 2}, SMALL),
    "CSV": (CSV, {}, TINY),
    "JSON": (JSON, {}, TINY),
    "an Arrow stream": (arrow_stream, {}, SMALL_FOR_TEXT),
    "Feather": (FEATHER, {}, SMALL),
    "shards": (shards, {}, SMALL),
    "TFRecord": (TFRECORD, {}, TINY),
    "TFRecord with gzip": (TFRECORD_GZIP, {}, TINY),
    "TFRecord of short texts": (TFRECORD_OF_TEXTS, {}, {"memory_budget": 220_000}),
    "TFRecord of short texts, sharded": (
        TFRECORD_OF_TEXTS,
        LAST_OF_THREE,
        {"memory_budget": 220_000},
    ),
}
for name, (source, options, budget) in IN_BOTH_WAYS.items():
    CASES[f"fits: {name}"] = (source, options)
    CASES[f"windows: {name}"] = (source, options | budget)


def input_fn_of(case, folder):
    source, options = CASES[case]
    return source(folder, **DEFAULTS | options)


def bytes_of(column):
    """Return a column of a batch as bytes, which are the same for `str` and for `bytes` text."""
    if column.dtype != object:
        return column.astype("<f8" if column.dtype.kind == "f" else "<i8").tobytes()
    if isinstance(column[0], np.ndarray):
        return repr([cell.tolist() for cell in column]).encode()
    return "\n".join(column).encode() if isinstance(column[0], str) else b"\n".join(column)


def digest(batches):
    """Return a digest of every value in these batches, and of where each batch ends."""
    hashed, count = hashlib.sha256(), 0
    for batch in batches:
        count += 1
        for name in sorted(batch):
            hashed.update(f"{len(batch[name])} rows of {name}:".encode())
            hashed.update(bytes_of(batch[name]))
    return f"{count} batches, {hashed.hexdigest()[:16]}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    write_files(folder)
    return folder


@pytest.fixture(scope="module")
def recorded():
    return json.loads(RECORDED.read_text())


@pytest.mark.filterwarnings("ignore:shuffle=True mixes rows")
@pytest.mark.parametrize("case", CASES)
def test_the_batches_are_the_recorded_ones(case, folder, recorded):
    assert digest(input_fn_of(case, folder).as_numpy_iterator()) == recorded[case]


@pytest.mark.parametrize("case", [case for case in CASES if "short texts" in case])
def test_records_that_are_parsed_after_the_shuffle_come_in_the_same_order(case, folder, recorded):
    """A Dataset shuffles such records before it parses them. The NumPy iterator parses first."""
    dataset = input_fn_of(case, folder)()
    assert digest(dataset.as_numpy_iterator()) == recorded[case]


def test_every_recorded_digest_still_has_its_case(recorded):
    assert recorded.keys() == CASES.keys()


def print_digests():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_files(folder)
        digests = {case: digest(input_fn_of(case, folder).as_numpy_iterator()) for case in CASES}
    print(json.dumps(digests, indent=2))


if __name__ == "__main__":
    print_digests()
