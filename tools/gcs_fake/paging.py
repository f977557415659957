"""Cuts a sorted listing into pages."""

import itertools
from collections.abc import Callable, Iterable
from typing import TypeVar

from tools.gcs_fake import continuation
from tools.gcs_fake.messages import Json, Request
from tools.gcs_fake.service import Service

Entry = TypeVar("Entry")
Position = tuple[str, int]  # A name, and a generation or 0.


def page(
    service: Service,
    request: Request,
    scope: object,
    entries_from: Callable[[str], Iterable[tuple[Position, Entry]]],
    size_parameter: str = "maxResults",
) -> tuple[list[Entry], Json]:
    """One page, and its `nextPageToken` field. `entries_from(name)` may leave out what precedes `name`."""
    token = request.query.get("pageToken")
    after = tuple(continuation.decode(token, scope)) if token else ("", 0)
    size = min(request.number(size_parameter) or service.page_size, service.page_size)
    with service.lock:
        found = list(itertools.islice((pair for pair in entries_from(after[0]) if pair[0] > after), size + 1))
    more = {"nextPageToken": continuation.encode(found[size - 1][0], scope)} if len(found) > size else {}
    return [entry for _, entry in found[:size]], more


def listing(kind: str, more: Json, **lists: list) -> Json:
    """An empty list is absent."""
    return {"kind": kind, **more, **{name: entries for name, entries in lists.items() if entries}}
