"""The folders of exports. Each is named by the time in seconds, and appears only when whole.

A server may watch the base folder, so an export is written as a draft and then renamed. Several
processes may export to one base. Each holds a shared lock on it while it has a draft, so whoever
gets the exclusive lock knows that any draft there was left by a dead process.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
import uuid
from collections.abc import Callable

import tensorflow as tf

from inputfns.support.locks import Busy, locked

# The folder within an export for files that its graph does not use.
EXTRA_ASSETS = "assets.extra"


def new_export(base: str, write: Callable[[str], None]) -> bytes:
    """Have `write` fill a draft folder, give that its timestamp in `base`, and return its path."""
    draft = os.path.join(base, f"temp-{uuid.uuid4().hex}")
    tf.io.gfile.makedirs(base)
    _remove_drafts(base)
    try:
        with locked(base, shared=True):
            write(draft)
            return os.fsencode(_publish(draft, base))
    finally:
        if tf.io.gfile.exists(draft):
            tf.io.gfile.rmtree(draft)


def _remove_drafts(base: str) -> None:
    """Delete what killed processes left, if a lock shows that no live one exports here."""
    with contextlib.suppress(Busy, tf.errors.OpError), locked(base) as is_held:
        for name in tf.io.gfile.listdir(base) if is_held else ():
            if re.fullmatch("temp-[0-9a-f]{32}", name):
                tf.io.gfile.rmtree(os.path.join(base, name))


def exports_in(base: str) -> list[str]:
    """Return the folders of the finished exports in `base`, oldest first."""
    names = tf.io.gfile.listdir(base) if tf.io.gfile.isdir(base) else []
    stamps = [name for name in (each.rstrip("/") for each in names) if name.isdecimal()]
    # A short number is a version that somebody named by hand, and is not ours to count or delete.
    return [os.path.join(base, name) for name in sorted(stamps) if len(name) == 10]


def _publish(draft: str, base: str) -> str:
    """Rename the draft to a timestamp above all others, since servers load the highest."""
    earlier_stamps = [int(os.path.basename(path)) for path in exports_in(base)]
    stamp = max(int(time.time()), max(earlier_stamps, default=0) + 1)
    while True:
        folder = os.path.join(base, str(stamp))
        try:
            tf.io.gfile.rename(draft, folder)
        except tf.errors.OpError:
            if not tf.io.gfile.exists(folder):
                raise
            stamp += 1  # Another process took this one.
        else:
            return folder
