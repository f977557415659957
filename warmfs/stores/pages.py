"""Following a listing to its end."""

import errno
from collections.abc import Callable, Iterator

from warmfs.errors import os_error
from warmfs.stores.base import Page


def all_pages(fetch: Callable[[str | None], Page], url: str) -> Iterator[Page]:
    """`fetch(token)` gets one page, and the first for None."""
    seen: set[str | None] = set()
    token = None
    while token not in seen:
        seen.add(token)
        page = fetch(token)
        yield page
        if (token := page.next_token) is None:
            return
    raise os_error(errno.EIO, url, "The listing repeats a page token and would never end")
