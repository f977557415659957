"""The progress bar: on a terminal only, and gone when the work ends."""

import os
import sys
import threading
from collections.abc import Mapping
from typing import Any, Self

from fsspec.callbacks import Callback

from warmfs.cli.output import bar_erasers

_BYTES = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
_FILES = {"unit": " files"}


def is_watched() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


class Meter:
    """`total` is None if unknown. Any thread may advance it."""

    def __init__(self, label: str, total: int | None, *, in_bytes: bool = True, is_wanted: bool = True):
        self._lock = threading.Lock()
        self._bar = (
            _new_bar(label, total, _BYTES if in_bytes else _FILES) if is_wanted and is_watched() else None
        )

    def advance(self, amount: int) -> None:
        if self._bar is not None:
            with self._lock:
                self._bar.update(amount)

    def callback(self, sizes: Mapping[str, int]) -> Any:
        """For a bulk call on files of these `sizes`, by name."""
        return _Files(self, sizes)

    def __enter__(self) -> Self:
        if self._bar is not None:
            bar_erasers.append(self._bar.clear)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            bar_erasers.remove(self._bar.clear)
            self._bar.close()


class _Files(Callback):  # type: ignore[misc]
    def __init__(self, meter: Meter, sizes: Mapping[str, int]) -> None:
        super().__init__()
        self._meter, self._sizes = meter, sizes

    def branched(self, source: str, target: str, **kwargs: Any) -> "_File":
        return _File(self._meter, self._sizes.get(source, 0))


class _File(Callback):  # type: ignore[misc]
    def __init__(self, meter: Meter, size: int) -> None:
        super().__init__()
        self._meter, self._left = meter, size

    def relative_update(self, amount: int = 1) -> None:
        self._left -= amount
        self._meter.advance(amount)

    def close(self) -> None:
        """What a store copies by itself is not counted on the way."""
        if self._left > 0 and sys.exception() is None:
            self.relative_update(self._left)


def _new_bar(label: str, total: int | None, units: Mapping[str, Any]) -> Any:
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # Its own is for processes, and on macOS starts one.
    # The terminal of a container may claim to have no columns, and tqdm would then draw nothing.
    has_size = all(os.get_terminal_size(sys.stderr.fileno()))
    shape = {"dynamic_ncols": True} if has_size else {"ncols": 80, "nrows": 24}
    return tqdm(desc=label, total=total, leave=False, miniters=1, smoothing=0.1, **units, **shape)
