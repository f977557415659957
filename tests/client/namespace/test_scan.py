import bisect
import functools
import random

import pytest

from warmfs.client.namespace.scan import scan
from warmfs.runtime.loop import run, sleep
from warmfs.stores.base import Entry, Page, Store, SupportsListingAfter, page_of

COUNT = 6000
LAYOUTS = {
    "counted": lambda n, _: f"img_{n:012}.jpg",
    "unpadded": lambda n, _: f"{n}.jpg",
    "hashed": lambda _, generator: generator.randbytes(8).hex(),
    "classes": lambda n, _: f"n0{1440764 + n // 130 * 977}/n0{1440764 + n // 130 * 977}_{n}.JPEG",
    "foreign": lambda n, _: f"{chr(0x4E00 + n // 900)}{chr(0x1F600 + n // 30 % 30)}{n}",
}


@functools.cache
def names_of(layout):
    generator = random.Random(0)
    return sorted(f"b/{LAYOUTS[layout](n, generator)}" for n in range(COUNT))


class Paged(Store):
    """It counts round trips: a request is one later than the latest reply before it."""

    def __init__(self, names, page_size):
        self.names, self.page_size = names, page_size
        self.requests = self.trips = 0

    def url(self, name):
        return name

    async def list_page(self, prefix, *, recursive, token, limit=None):
        entries = [Entry(name) for name in self.names if name.startswith(prefix)]
        return await self._page(page_of(entries, prefix, recursive=recursive).entries, int(token or 0))

    async def _page(self, entries, start, make=lambda entry: entry):
        self.requests, trip, end = self.requests + 1, self.trips + 1, start + self.page_size
        await sleep(1e-4)
        self.trips = max(self.trips, trip)
        return Page(list(map(make, entries[start:end])), str(end) if end < len(entries) else None)


class Ordered(Paged, SupportsListingAfter):
    async def list_after(self, prefix, after, *, recursive, token, directories=False):
        return await self._page(self.names, int(token or self.start(after)), Entry)

    def start(self, after):
        return bisect.bisect_right(self.names, after)


def scanned(store):
    found = []
    run(scan(store, "b/", found.extend, recursive=True, concurrency=64))
    return sorted(entry.name for entry in found)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_flat_listing_is_cut_into_ranges(layout):
    store, pages = Ordered(names_of(layout), 30), COUNT // 30
    assert scanned(store) == store.names
    assert store.requests < 1.5 * pages
    assert store.trips < pages / 3


def test_a_short_listing_costs_nothing_more():
    store = Ordered(names_of("counted")[:2000], 1000)
    assert (scanned(store), store.requests) == (store.names, 2)


def test_a_server_that_ignores_the_start_loses_nothing():
    store = Ordered(names_of("counted")[:1000], 100)
    store.start = lambda after: 0
    assert sorted(set(scanned(store))) == store.names
    assert store.requests < 50


@pytest.mark.parametrize("first", [0, 500])
def test_a_server_with_an_order_of_its_own_loses_nothing(first):
    names = names_of("counted")[:1000]
    store = Ordered(names[:first] + names[first:][::-1], 100)
    assert sorted(set(scanned(store))) == names


@pytest.mark.parametrize(("per_directory", "most_trips"), [(200, 5), (2, 20)])
def test_other_stores_list_large_directories_side_by_side(per_directory, most_trips):
    store = Paged(sorted(["b/top", *(f"b/{n // per_directory}/{n}" for n in range(2999))]), 150)
    assert scanned(store) == store.names
    assert store.trips <= most_trips
    assert store.requests < 40
