"""Progress bars. They show only on a terminal or in a notebook, so that logs stay clean."""

from __future__ import annotations

import importlib.util
import sys

import tqdm

_QUIET_SECONDS = 1.5  # How long a pass runs before its bar shows.


def progress_bar(total: int | None, unit: str, description: str) -> tqdm.tqdm:
    """Return a bar that shows on a terminal or in a notebook, and is silent anywhere else."""
    return _bar(total=total, unit=unit, desc=description)


def pass_progress(total: int | None, unit: str, description: str) -> tqdm.tqdm:
    """Return a bar for a pass over data. It shows only once that has taken long, and then goes."""
    return _bar(
        total=total, unit=unit, desc=description, unit_scale=True, delay=_QUIET_SECONDS, leave=False
    )


def _bar(**options: object) -> tqdm.tqdm:
    notebook = _in_notebook()
    if notebook and importlib.util.find_spec("ipywidgets"):  # Older tqdm raises without it.
        from tqdm.auto import tqdm as notebook_bar  # Looks for widgets as it is imported.

        return notebook_bar(**options)
    visible = notebook or (sys.stderr is not None and sys.stderr.isatty())
    return _Bar(disable=not visible, miniters=1, **options)


class _Bar(tqdm.tqdm):
    monitor_interval = 0  # Otherwise tqdm starts a thread that outlives the bar, even when off.


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
