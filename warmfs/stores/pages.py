"""Following a listing to its end, without trusting the server to keep to it."""

import errno
from collections.abc import Callable, Iterator

from warmfs.errors import os_error
from warmfs.stores.base import Page, Store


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


def refuse_strays(store: Store, prefix: str, page: Page) -> None:
    """What a server lists beyond the prefix would otherwise be copied, or deleted, with the rest."""
    # An unfinished write, which is hidden, is listed as the directory that holds it.
    directory = prefix.rpartition("/")[0].rstrip("/")
    for entry in page.entries:
        if entry.name.startswith(prefix):
            continue
        if not entry.is_directory or entry.name.rstrip("/") != directory:
            cause = f"The server listed {store.url(entry.name)!r}, which lies outside what was asked for"
            raise os_error(errno.EIO, store.url(prefix), cause)
