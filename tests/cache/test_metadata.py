import math

import warmfs
from warmfs.cache.metadata import MetadataCache


def test_an_answer_is_as_old_as_its_question():
    clock = warmfs.FakeClock(0)
    cache = MetadataCache(10, clock)
    ticket = cache.ticket()
    clock.set_now_seconds(9)
    cache.put(ticket, [("a", (1,))])
    assert cache.get("a") == (1,)
    clock.set_now_seconds(10)
    assert cache.get("a") is None


def test_an_answer_that_raced_with_a_write_is_not_kept():
    cache = MetadataCache(math.inf, warmfs.FakeClock(0))
    ticket = cache.ticket()
    cache.forget(["a"])
    cache.put(ticket, [("a", (1,))])
    assert cache.get("a") is None


def test_setting_the_clock_back_ends_the_trust():
    clock = warmfs.FakeClock(100)
    cache = MetadataCache(10, clock)
    cache.put(cache.ticket(), [("a", (1,))])
    clock.set_now_seconds(0)
    assert cache.get("a") is None


def test_the_entries_of_listings_count_towards_the_bound(monkeypatch):
    monkeypatch.setattr("warmfs.cache.metadata._MAX_ENTRIES", 4)
    cache = MetadataCache(math.inf, warmfs.FakeClock(0))
    cache.put(cache.ticket(), [("a", (1, 2, 3)), ("b", (1, 2)), ("huge", (0,) * 5), ("missing", ())])
    assert [cache.get(key) for key in ("a", "b", "huge", "missing")] == [None, (1, 2), None, None]


def test_forgetting_many_directories_does_not_search_every_key_for_each(monkeypatch):
    cache, looks = MetadataCache(math.inf, warmfs.FakeClock(0)), []
    cache.put(cache.ticket(), [(f"{number}/a", (1,)) for number in range(1000)])
    is_void = cache._is_void
    monkeypatch.setattr(cache, "_is_void", lambda *given: looks.append(given) or is_void(*given))
    for number in range(500):
        cache.forget_under(f"{number}/")
        assert (cache.get(f"{number}/a"), cache.get("999/a")) == (None, (1,))
        cache.put(cache.ticket(), [(f"{number}/b", (2,))])
        assert cache.get(f"{number}/b") == (2,)
    assert len(looks) < 20 * 500
    cache.forget_under("")
    assert cache.get("999/a") is None
