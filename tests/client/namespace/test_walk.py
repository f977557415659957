"""What it costs to go through many directories, in requests and in entries listed."""

import itertools
import math
import random

import pytest

import warmfs
from warmfs import gfile
from warmfs.client.namespace import siblings, walk
from warmfs.stores import memory
from warmfs.stores.base import WriteSpec

PAGE = 50


@pytest.fixture(autouse=True)
def pages(monkeypatch):
    """The size of every page that is listed. Pages are short, so that small trees take many."""
    sizes, list_page = [], memory.MemoryStore.list_page

    def recording(*given, **named):
        sizes.append(len((page := list_page(*given, **named)).entries))
        return page

    monkeypatch.setattr(memory.MemoryStore, "list_page", recording)
    for module, name in [(memory, "_PAGE"), (siblings, "PAGE"), (walk, "PAGE")]:
        monkeypatch.setattr(module, name, PAGE)
    monkeypatch.setattr(walk, "_MAX_AHEAD", 10 * PAGE)
    return sizes


@pytest.fixture
def fill(make_fs, root, pages):
    pages.clear()

    def fill(names):
        store = make_fs().client._session.store.inner
        for name in names:
            if name.endswith("/"):
                store.make_directory(f"{root}/{name[:-1]}")
            else:
                store.put(WriteSpec(f"{root}/{name}"), memoryview(b"x"))

    return fill


WIDE = [f"{folder:03}/{file}" for folder in range(300) for file in range(4)]
DEEP = ["/".join(f"{number:05b}{rest}") for number in range(32) for rest in range(10, 42)]


def files_in(visits):
    return sorted(f"{directory}/{name}" for directory, _, files in visits for name in files)


@pytest.mark.parametrize("names", [WIDE, DEEP], ids=["wide", "deep"])
@pytest.mark.parametrize("topdown", [True, False])
def test_a_whole_walk_costs_about_as_much_as_find(make_fs, root, fill, pages, names, topdown):
    fill(names)
    found, cost = make_fs().find(root), len(pages)
    assert files_in(make_fs().walk(root, topdown=topdown)) == found
    assert len(pages) - cost <= (1.5 if names is WIDE else 3) * cost


@pytest.mark.parametrize(
    "call",
    [
        lambda fs, root: files_in(gfile.walk(f"memory://{root}")),
        lambda fs, root: fs.glob(f"{root}/*/*"),
        lambda fs, root: fs.glob(f"{root}/*/[0-9]"),
        lambda fs, root: fs.glob(f"{root}/**/?"),
        lambda fs, root: fs.glob(f"{root}/*/**/?"),
        lambda fs, root: fs.cat(f"{root}/*", recursive=True),
        lambda fs, root: fs.find(root, maxdepth=2),
        lambda fs, root: fs.du(root, total=False, maxdepth=2),
        lambda fs, root: files_in(fs.walk(root, maxdepth=2)),
    ],
)
def test_so_do_the_other_calls_that_enter_every_directory(make_fs, root, fill, pages, call):
    fill(WIDE)
    assert len(call(make_fs(), root)) == len(WIDE)
    assert len(pages) <= 2 * len(WIDE) / PAGE


@pytest.mark.parametrize("seed", range(4))
def test_listing_ahead_changes_no_result(make_fs, root, fill, monkeypatch, seed):
    rng, segments = random.Random(seed), ["a", "a-", "a.b", "a0", "ab", "b", "é", ""]

    def name():
        below = rng.choices(segments, k=rng.randrange(3))
        return "/".join([rng.choice(segments[:-1]) + str(rng.randrange(9)), *below])

    def results():
        fs, prunes, visits = make_fs(), random.Random(seed), []
        for directory, folders, files in fs.walk(root, detail=True):
            visits.append((directory, dict(folders), files))
            if folders and prunes.random() < seed / 50:
                folders.popitem()
        patterns = [fs.glob(f"{root}/{each}", detail=True) for each in ("*/*", "a*/a*/*", "*/b/*", "*/**")]
        patterns.append(fs.expand_path(f"{root}/*", recursive=True))
        return visits, patterns, fs.find(root, maxdepth=2, withdirs=True, detail=True)

    fill(name() for _ in range(200))
    ahead = results()
    for module in (walk, siblings):
        monkeypatch.setattr(module, "has_cheap_recursion", lambda *_: False)
    assert ahead == results()


@pytest.mark.parametrize("how", ["one", "each", "maxdepth"])
def test_what_is_pruned_is_not_listed(make_fs, root, fill, pages, how):
    fill(f"{folder:02}/a" for folder in range(40))
    fill(f"25x/{n}" if how == "one" else f"{n % 40:02}/25x/{n}" for n in range(1000))
    visits = []
    for visit in make_fs().walk(root, maxdepth=2 if how == "maxdepth" else None):
        visits.append(visit)
        if how != "maxdepth" and "25x" in visit[1]:
            visit[1].remove("25x")
    assert len(files_in(visits)) == 40
    assert len(pages) <= 41
    assert sum(pages) <= 121


def test_a_large_directory_among_small_ones_is_not_listed_over_and_over(make_fs, root, fill, pages):
    fill([*WIDE, *(f"150/large/{n}" for n in range(1000))])
    assert len(files_in(make_fs().walk(root))) == len(WIDE) + 1000
    assert sum(pages) <= 2 * (len(WIDE) + 1000)


@pytest.mark.parametrize("count", [1, 12])
def test_a_walk_that_stops_early_has_listed_little(make_fs, root, fill, pages, count):
    fill(DEEP)
    assert len(list(itertools.islice(make_fs().walk(root), count))) == count
    assert sum(pages) <= 10 * count


def test_what_is_held_ahead_is_bounded(make_fs, root, fill, pages, monkeypatch):
    monkeypatch.setattr(walk, "_MAX_AHEAD", PAGE)
    fill(WIDE)
    for walked, _ in enumerate(make_fs().walk(root)):
        assert sum(pages) - 300 <= 4 * walked + 2 * PAGE


def test_own_changes_show_at_once_and_those_of_others_to_a_slow_walk(make_fs, root, fill):
    fill(WIDE)
    fs, visits = make_fs(clock=(clock := warmfs.FakeClock(0))), {}
    for directory, _, files in fs.walk(root):
        visits[directory[-3:]] = files
        if directory.endswith("/120"):
            fs.rm(f"{root}/121/0")
            fs.pipe(f"{root}/122/new/file", b"")
        if directory.endswith("/130"):
            fill(["131/rival"])
            clock.set_now_seconds(10)
    assert (visits["121"], visits["new"], visits["131"][-1]) == (["1", "2", "3"], ["file"], "rival")


def test_with_metadata_ttl_a_second_pass_asks_nothing(make_fs, root, fill, pages):
    fill(WIDE)
    for call in (lambda fs: list(fs.walk(root)), lambda fs: fs.glob(f"{root}/*/*")):
        first = call(fs := make_fs(metadata_ttl=math.inf))
        pages.clear()
        assert (call(fs), pages) == (first, [])


def test_the_memory_store_looks_only_at_what_it_lists(make_fs, root, fill, monkeypatch):
    monkeypatch.setattr(memory, "_MAX_RUN", 8)
    fill(random.Random(0).sample(WIDE, len(WIDE)))
    fs, looks, first_from = make_fs(), [], memory._keys.first_from
    monkeypatch.setattr(memory._keys, "first_from", lambda key: looks.append(key) or first_from(key))
    assert (len(fs.ls(f"{root}/150")), fs.isdir(root), len(looks)) == (4, True, 7)
    assert len(fs.ls(root)) == 300
    assert len(looks) < 320
    fs.rm(f"{root}/1*", recursive=True)
    assert fs.find(root) == [f"{root}/{name}" for name in WIDE if name[0] != "1"]
