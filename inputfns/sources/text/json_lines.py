"""Finds the damaged lines of JSON Lines, so that `skip_errors` can leave out just those.

It is used only after the ordinary parse has failed. A damaged line is replaced by an empty one, so
the other lines keep their numbers.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator

from inputfns.sources.skipping import SkipList, Skipped
from inputfns.sources.text.json_records import BadRecord
from inputfns.sources.text.records import whole_lines

Check = Callable[[bytes, int], None]
"""Raises BadRecord unless the text, which begins at this line, is whole records."""

_SAMPLED_LINES = 16


def has_a_record_a_line(text: Iterator[bytes], name: str, check: Check) -> bool:
    """Tell whether the text is JSON Lines, and not an array or indented records.

    The lines of those mean nothing alone, so none can be left out. The text counts as JSON Lines if
    it opens no array of objects, and at least half of its first lines are whole records.
    """
    lines = (line for block in whole_lines(text, name) for line in block.splitlines())
    sample = list(itertools.islice(filter(bytes.strip, lines), _SAMPLED_LINES))
    if not sample or re.match(rb"\s*\[\s*(\{|$)", sample[0]):
        return False
    return 2 * sum(not any(_faults([line], 1, check)) for line in sample) >= len(sample)


def sound_lines(text: Iterator[bytes], name: str, check: Check, skips: SkipList) -> Iterator[bytes]:
    """Yield the text with each line blanked that is no record, and add those lines to `skips`."""
    first = 1
    for block in whole_lines(text, name):
        lines = block.splitlines(keepends=True)
        for line, error in _faults(lines, first, check):
            skips.add(Skipped.of(error, name, f"line {line:,}"))
            lines[line - first] = b"\n"
        first += len(lines)
        yield b"".join(lines)


def _faults(lines: list[bytes], first: int, check: Check) -> Iterator[tuple[int, BadRecord]]:
    """Yield the number and the error of each line that is no record.

    `first` is the number of `lines[0]` in its file, counted from 1. A group that fails is halved
    until each fault stands alone, since checking every line is slow.
    """
    try:
        check(b"".join(lines), first)
    except BadRecord as error:
        if half := len(lines) // 2:
            yield from _faults(lines[:half], first, check)
            yield from _faults(lines[half:], first + half, check)
        else:
            yield first, error
