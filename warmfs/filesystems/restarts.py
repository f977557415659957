"""Starting a read over, for calls that have handed the user nothing yet."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from warmfs.errors import ObjectChangedError
from warmfs.stores.verifying import DamagedDownload

T = TypeVar("T")

_RESTARTS = 2


def restarting(
    read: Callable[[], T], after: tuple[type[OSError], ...] = (ObjectChangedError, DamagedDownload)
) -> T:
    for _ in range(_RESTARTS):
        with contextlib.suppress(*after):
            return read()
    return read()
