"""A call's requests follow its job and not the length of the run, and it says what it did."""

import logging
import re

import pytest

from tests.checkpoint.states import assert_tidy, folder, shards, state_of
from warmfs.checkpoint.run import folder as run_folder
from warmfs.client import drivers
from warmfs.stores import memory
from warmfs.stores.base import Page, SupportsListingAfter

PAGE = 100
BEST = {"keep_best": 2, "best_metric": "loss", "best_mode": "min"}


class PagedStore(memory.MemoryStore, SupportsListingAfter):
    """Lists as S3 does, but in smaller pages."""

    def list_page(self, prefix, *, recursive, token, limit=None):
        entries = super().list_page(prefix, recursive=recursive, token=None).entries
        keyed = sorted((entry.name + "/" * entry.is_directory, entry) for entry in entries)
        later = [each for each in keyed if each[0] > (token or "")]
        return Page([entry for _, entry in later[:PAGE]], later[PAGE - 1][0] if later[PAGE:] else None)

    def list_after(self, prefix, after, *, recursive, token, directories=False):
        return self.list_page(prefix, recursive=recursive, token=token or after)


@pytest.fixture
def paged(monkeypatch):
    monkeypatch.setattr(drivers, "MemoryStore", PagedStore)
    monkeypatch.setattr(run_folder, "_PAGE", PAGE - 10)


@pytest.fixture
def make_run(connect, fs, root):
    """Steps from 1 on, of which the earlier are the better. Copying is quicker than saving."""

    def make_run(count):
        for step in (1, 2, 3):
            connect(f"/{count}").save(step, b"state", {"loss": step})
        third = folder(f"{root}/{count}", 3)
        files = {name.removeprefix(third): fs.cat(name) for name in fs.find(third)}
        folders = [folder(f"{root}/{count}", step) for step in range(4, count + 1)]
        fs.pipe({each + name: data for each in folders for name, data in files.items()})
        return f"/{count}"

    return make_run


@pytest.fixture
def cost(requests):
    def cost(call, *arguments):
        requests.made.clear()
        call(*arguments)
        return len(requests.made)

    return cost


@pytest.mark.parametrize(
    "policy", [{}, {"keep_last": 1000}, {"keep_every": 1}, {"keep_last": 1000, **BEST}], ids=str
)
def test_even_a_new_process_saves_to_a_long_run_as_cheaply(connect, make_run, cost, policy):
    costs = {}
    for count in (5, 120):
        manager = connect(make_run(count), **policy)
        costs[count] = [cost(manager.save, count + more, b"new", {"loss": 9}) for more in (1, 2, 3)]
    assert all(long <= short for short, long in zip(*costs.values(), strict=True)), costs


@pytest.mark.parametrize("policy", [{}, {"keep_last": 1000}, {"keep_every": 1, **BEST}], ids=str)
def test_a_run_of_many_pages_is_listed_once(paged, connect, make_run, cost, policy):
    costs = {}
    for count in (5, 250):
        manager = connect(make_run(count), **policy)
        manager.save(count + 1, b"new")
        costs[count] = [
            cost(manager.save, count + 2, b"newer"),
            cost(list, manager.new_steps(count + 2, timeout=0)),
            cost(connect(f"/{count}").restore, 3),
            cost(manager.latest_step),
            cost(manager.restore),
        ]
        assert (manager.latest_step(), manager.restore()) == (count + 2, b"newer")
    assert costs[250] == [*costs[5][:3], costs[5][3] + 1, costs[5][4] + 1]  # The notices are listed apart.


@pytest.mark.parametrize(
    "policy", [{"keep_last": 120}, {"keep_last": 120, "keep_every": 50, **BEST}], ids=str
)
def test_deleting_looks_at_all_that_displaces_in_few_requests(connect, make_run, cost, fs, root, policy):
    manager = connect(at := make_run(125), **policy)
    manager.save(126, b"new")
    best = [1, 2] if "keep_best" in policy else []
    assert manager.steps() == [*best, *range(7, 127)]
    assert cost(manager.save, 127, b"newer") < 25
    fs.rm(shards(fs, root + at, 60)[0])
    manager.save(128, b"newest")
    assert manager.steps() == [*best, *range(8, 129)]


def test_a_new_process_counts_a_full_window_without_reading_it(connect, make_run, cost, fs, root):
    at = make_run(125)
    fs.rm(shards(fs, root + at, 60)[0])
    fs.pipe(shards(fs, root + at, 70)[0], b"short")
    fs.pipe(f"{folder(root + at, 80)}/manifest.json", b"")
    fs.pipe(f"{folder(root + at, 120)}/manifest.json", b"{")
    fs.pipe(stray := f"{folder(root + at, 90)}/shard-{'0' * 24}-00000.safetensors", b"abandoned")
    manager = connect(at, keep_last=120)
    assert cost(manager.save, 126, b"new") < 60
    assert (manager.steps(), fs.exists(stray)) == (list(range(3, 127)), False)
    fs.pipe(f"{folder(root + at, 3)}/manifest.json", b"{")  # It has been counted, but is read before it goes.
    for step in (127, 128):
        manager.save(step, b"new")
    assert manager.steps() == [3, *range(5, 129)]


def test_the_steps_and_the_best_take_few_requests(connect, make_run, cost, fs, root):
    manager = connect(at := make_run(120))
    assert (manager.steps(), manager.best_step("loss", "max")) == (list(range(1, 121)), 120)
    assert max(cost(manager.steps), cost(manager.best_step, "loss", "min")) == 2
    fs.rm(shards(fs, root + at, 1)[0])
    connect(at).save(50, 50, {"loss": 7}, rewind=True)
    assert (manager.best_step("loss", "min"), manager.best_step("loss", "max")) == (2, 50)
    assert max(cost(manager.latest_step), cost(manager.save, 51, 51)) < 25


def test_what_others_do_far_below_the_newest_steps_is_seen(paged, connect, make_run, fs, root):
    at = make_run(130)
    fs.rm([folder(root + at, 40), folder(root + at, 41)], recursive=True)
    watcher, saver, follower = connect(at), connect(at), connect(at).new_steps(38, timeout=0)
    assert (watcher.latest_step(), saver.latest_step(), next(follower)) == (130, 130, 39)
    connect(at).save(40, b"again", rewind=True)
    assert (watcher.latest_step(), watcher.restore(), list(follower)) == (40, b"again", [40])
    connect(at).save(10**8, b"far")
    with pytest.raises(ValueError, match="below the latest step"):
        saver.save(2 * 10**7, b"")


def test_what_a_dead_saver_left_far_back_goes_within_the_hour(paged, connect, make_run, fs, root, clock):
    manager = connect(at := make_run(130), keep_every=1)
    for step in (2, 120):
        fs.pipe(f"{folder(root + at, step)}/shard-{'0' * 24}-00000.safetensors", b"abandoned")
    manager.save(131, 131)
    assert len(shards(fs, root + at, 120)) == 1
    clock.sleep(3601)
    manager.save(132, 132)
    assert_tidy(fs, root + at, range(1, 133))


def test_passes_that_overlap_share_no_memory(connect, requests, fs, root):
    """As when a distributed save in the background ends during the manager's next one."""
    manager, other = connect(keep_last=1), connect()
    manager.save(1, 1)
    other.__setstate__(manager.__getstate__())

    def save_meanwhile(kind, name):
        if kind == "list_page" and name.endswith("00001/"):
            requests.before = None
            other.save(3, 3)

    requests.before = save_meanwhile
    manager.save(2, 2)
    assert manager.steps() == [3]
    manager.save(4, 4)
    assert_tidy(fs, root, [4])


def test_each_save_restore_and_removal_logs_a_line(connect, root, caplog):
    caplog.set_level(logging.INFO, "warmfs")
    manager = connect(keep_last=1)
    for step in (1, 2):
        manager.save(step, state_of(1))
    manager.restore(only="head")
    manager.delete(2)
    lines = [re.sub(r"\d+\.\d\d s", "T", line).replace(f"memory:/{root}", "URL") for line in caplog.messages]
    assert lines == [
        "Saved step 1 to 'URL': 37.8 KiB in T",
        "Saved step 2 to 'URL': 37.8 KiB in T, of which 37.8 KiB were copied in the store",
        "Retention removed step 1 from 'URL': 37.8 KiB in T",
        "Restored step 2 from 'URL': 2.3 KiB in T",
        "Deleted step 2 from 'URL': 37.8 KiB in T",
    ]
