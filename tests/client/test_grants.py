import random

import pytest

from warmfs.cache.disk import DiskTier
from warmfs.client.grants import Grants
from warmfs.runtime.loop import run


@pytest.fixture
def make(make_fs, tmp_path):
    session = make_fs(cache_dir=tmp_path).client._session
    return lambda count: Grants(session, b"list", count)


@pytest.fixture
def moved(monkeypatch):
    """The sizes of the records that are written and read."""
    sizes, save, load = [], DiskTier.save_record, DiskTier.load_record

    def saving(tier, key, data):
        sizes.append(len(data))
        save(tier, key, data)

    def loading(tier, key, *, renew):
        sizes.append(len((data := load(tier, key, renew=renew)) or b""))
        return data

    monkeypatch.setattr(DiskTier, "save_record", saving)
    monkeypatch.setattr(DiskTier, "load_record", loading)
    return sizes


def batch(grants, numbers):
    run(grants.load())
    for number in numbers:
        grants.add(number)
    run(grants.save())


def test_a_batch_costs_no_more_in_a_longer_list(make, moved):
    workers, pick = [make(count := 10_000_000), make(count)], random.Random(0)
    for grants in workers:
        batch(grants, [pick.randrange(count)])
    moved.clear()
    for grants in workers * 10:
        batch(grants, pick.sample(range(count), 64))
    assert sum(moved) < 20 * 12_000


@pytest.mark.parametrize("count", [9000, 100_000])
def test_every_process_learns_all_that_the_others_were_allowed(make, count):
    workers, numbers = [make(count) for _ in range(3)], random.Random(0).sample(range(count), 6000)
    for turn, start in enumerate(range(0, len(numbers), 300)):
        batch(workers[turn % 3], numbers[start : start + 300])
    for grants in [*workers, make(count)]:
        run(grants.load())
        assert {number for number in range(count) if number in grants} == set(numbers)


def test_lost_records_are_written_again(make, tmp_path):
    batch(grants := make(100_000), range(10))
    batch(grants, range(10, 1000))
    for record in tmp_path.rglob("*.facts"):
        record.unlink()
    batch(grants, [1000])
    run((other := make(100_000)).load())
    assert [number in other for number in range(1002)] == [True] * 1001 + [False]
