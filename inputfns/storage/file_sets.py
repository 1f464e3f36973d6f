"""Checks that the files of a folder or a glob are one whole data set, as far as names tell.

A folder may mix training and test files, hold the remains of an earlier export, or lack a part.
Reading it would work, and give the wrong rows without a word. `listing.py` runs these checks on
what each folder or glob finds, and the sources call `refuse_if_empty`.

A list of files is the user's own choice, so only `refuse_if_empty` applies to it.
"""

from __future__ import annotations

import collections
import fnmatch
import glob
import json
import posixpath
import re
from collections.abc import Sequence

from inputfns.errors import InputError, MissingFileError, UnreadableError, listed
from inputfns.storage.file import File

_SPLIT = re.compile(  # A whole word, or the first one of trainData.
    r"(?<![A-Za-z0-9])(?i:train(?:ing)?|test(?:ing)?|validation|valid|val|dev|eval|holdout)"
    r"(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
)
# Writers pad both numbers to five digits, unlike top-10-of-2023.
_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{5,})-of-(?P<count>\d{5,})[^/]*")
_SAVED_SHARD = re.compile(r"data-\d+-of-\d+\.arrow")
_OR_A_LIST = "To read them all as they are, pass a list of the files."


def without_stale_shards(files: Sequence[File]) -> list[File]:
    """Return the files without those that an earlier `save_to_disk` of Hugging Face left behind.

    The folder's `state.json` lists the current ones. Without that file, all are kept.
    """
    by_folder = collections.defaultdict[str, list[File]](list)
    for file in files:
        if _SAVED_SHARD.fullmatch(posixpath.basename(file.path)):
            by_folder[posixpath.dirname(file.path)].append(file)
    stale = set[File]()
    for folder, shards in by_folder.items():
        system, state = shards[0].filesystem, f"{folder}/state.json"
        if system.get_file_info(state).is_file:
            with system.open_input_stream(state) as handle:
                names = [each["filename"] for each in json.loads(handle.read())["_data_files"]]
            stale |= {file for file in shards if posixpath.basename(file.path) not in names}
    return [file for file in files if file not in stale]


def require_one_split(files: Sequence[File], root: str) -> None:
    """Raise if the files below `root` belong to several splits, such as training and test data.

    Paths are compared up to their first word such as `train` or `test`, without their numbers. Two
    that agree up to there, and differ in that word, are of two splits. So `2020/train.csv` beside
    `2021/test.csv` is an error, and `blood_test.csv` beside `night_train.csv` is not.
    """
    # By the text before the word, without numbers: the first file that has each word.
    splits = collections.defaultdict[str, dict[str, File]](dict)
    # By word: the exact texts before it, from which the remedy's glob is made.
    starts = collections.defaultdict[str, set[str]](set)
    for file in files:
        # A folder such as split=test is a column, so its rows can be told apart. It is blanked out
        # at the same length, so that positions in the path stay the same.
        below = re.sub(r"[^/]*=[^/]*/", lambda hive: "=" * len(hive[0]), file.path[len(root) :])
        if found := _SPLIT.search(below):
            splits[re.sub(r"\d+|=+", "", below[: found.start()])].setdefault(found[0], file)
            starts[found[0]].add(file.path[len(root) :][: found.start()])
    for by_word in splits.values():
        if len({word.lower() for word in by_word}) > 1:
            word = max(by_word, key=lambda each: each.lower().startswith("train"))
            file, (start, *others) = by_word[word], starts[word]
            folder = file.name.removesuffix(file.path[len(root) + 1 :])
            pattern = glob.escape(folder) + ("**/*" if others else glob.escape(start[1:]))
            raise InputError(
                f"{file.name} lies among the files of other splits, whose rows would be mixed: "
                f"there are {listed(by_word)}.",
                f"Pass a glob for one, such as {pattern + word + '*'!r}. {_OR_A_LIST}",
                path=file.name,
            )


def require_whole_sets(files: Sequence[File], pattern: str) -> None:
    """Raise if numbered files are missing from their set, or if two sets of one name are mixed.

    A name such as `train-00002-of-00004` tells which files belong together, and how many there are.
    Two sets show in a number that comes twice, in different counts, or in too many files. A missing
    file is no error if the glob `pattern` does not match its name: the user has left it out.
    """
    # The files by their stem, then by their count, and then by their number.
    sets = collections.defaultdict[str, dict[int, dict[int, File]]](dict)
    for file in files:
        if name := _NUMBERED.fullmatch(file.path):
            found = sets[name["stem"]].setdefault(int(name["count"]), {})
            if (twin := found.setdefault(int(name["number"]), file)) is not file:
                raise _two_sets(twin, file)
    for by_count in sets.values():
        (count, found), *others = by_count.items()
        file, *_ = found.values()
        if others:
            other, *_ = others[0][1].values()
            raise _two_sets(file, other, _glob_of(file) if len(sets) == 1 else None)
        if len(found) > count:
            raise _two_sets(file, found[max(found)])
        # A set is numbered from 1 if it has a file such as 00004-of-00004, and otherwise from 0.
        first, last_found = int(count in found), max(found)
        absent = (number for number in range(first, first + count) if number not in found)
        for number in absent if len(found) < count else ():
            missing = _with_number(file.name, number)
            if fnmatch.fnmatchcase(posixpath.basename(missing), pattern):
                raise MissingFileError(
                    f"{missing} is missing: only {len(found):,} of the {count:,} files are there.",
                    f"Write or copy it again. {_OR_A_LIST}",
                    path=missing,
                )
            if number > last_found:
                break


def _two_sets(one: File, other: File, pattern: str | None = None) -> InputError:
    or_a_glob = f", or pass a glob such as {pattern!r}" if pattern else ""
    return InputError(
        f"{one.name} and {other.name} are of two sets of the same data, so rows would repeat.",
        f"Delete the stale set{or_a_glob}. {_OR_A_LIST}",
        path=one.name,
    )


def _glob_of(file: File) -> str:
    """Return a glob for the file's set: `a-00002-of-00004.csv` gives `a-*-of-00004.csv`."""
    return re.sub(r"-\d+(-of-\d+[^/]*)$", r"-*\1", glob.escape(file.name))


def _with_number(name: str, number: int) -> str:
    """Return the name of the file with this number in the same set, padded to the same width."""
    return re.sub(r"\d+(?=-of-\d+[^/]*$)", lambda old: str(number).zfill(len(old[0])), name)


def refuse_if_empty(file: File, files: Sequence[File]) -> None:
    """Raise for a file of 0 bytes among others, which is what a failed copy or export leaves.

    Spark and Hadoop write such parts on purpose, and then mark their folder with `_SUCCESS`. So an
    empty file passes under that mark. `files` are all the files of the input.
    """
    if file.size or len(files) == 1:
        return
    # The folder above any key=value folders, which is where a partitioned job puts its mark.
    job = re.sub(r"(/[^/]+=[^/]*)*/[^/]*$", "", file.path)
    marks = {f"{job}/_SUCCESS", f"{posixpath.dirname(file.path)}/_SUCCESS"}
    if not any(info.is_file for info in file.filesystem.get_file_info(list(marks))):
        raise UnreadableError(
            f"{file.name} is empty (0 bytes), so its rows may be missing.",
            "Write or copy it again. If it rightly has no rows, delete it, or put a file named "
            "_SUCCESS beside it.",
            path=file.name,
        )
