"""What one thread's transaction does to the writes of others, such as a logger's beside a checkpoint's."""

import asyncio
import contextlib
import contextvars
import gzip
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from warmfs.client.write.upload import ObjectUpload


class Boom(Exception):
    pass


@pytest.fixture
def elsewhere():
    """Calls a function on one other thread."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda work, *arguments: pool.submit(work, *arguments).result()


@pytest.fixture
def joining(elsewhere):
    """Likewise, in a copy of the caller's context."""
    return lambda *call: elsewhere(contextvars.copy_context().run, *call)


def test_the_main_thread_joins_no_transaction(make_fs, root, elsewhere):
    fs = make_fs()
    elsewhere(fs.start_transaction)
    elsewhere(fs.pipe, f"{root}/deferred", b"1")
    fs.pipe(f"{root}/main", b"2")
    assert fs.ls(root) == [f"{root}/main"]
    elsewhere(fs.end_transaction)
    assert fs.cat(f"{root}/deferred") == b"1"


def test_a_rollback_takes_only_the_writes_of_its_context(make_fs, root, elsewhere, joining):
    fs = make_fs()
    with contextlib.suppress(Boom), fs.transaction:
        elsewhere(fs.pipe_file, f"{root}/piped", b"1")
        elsewhere(fs.write_text, f"{root}/written", "2")
        make_fs().pipe(f"{root}/on another filesystem", b"3")
        joining(fs.pipe_file, f"{root}/joined", b"4")
        assert len(fs.ls(root)) == 3
        raise Boom
    assert list(fs.cat(f"{root}/*").values()) == [b"3", b"1", b"2"]


def test_only_its_own_appends_wait_for_a_transaction(make_fs, root, elsewhere):
    fs = make_fs()

    def append(name):
        with fs.open(f"{root}/{name}", "a") as file:
            file.write("x")

    with fs.transaction:
        append("own")
        elsewhere(append, "log")
        elsewhere(append, "log")
        assert fs.cat(f"{root}/*") == {f"{root}/log": b"xx"}
    assert fs.cat(f"{root}/own") == b"x"


@pytest.mark.parametrize("is_nested", [False, True])
def test_tasks_on_one_thread_have_transactions_of_their_own(make_fs, root, is_nested):
    fs, together = make_fs(asynchronous=True), asyncio.Barrier(3)

    async def write(name):
        with contextlib.suppress(Boom), contextlib.nullcontext() if name == "plain" else fs.transaction:
            await together.wait()
            await fs._pipe_file(f"{root}/{name}", b"")
            await together.wait()
            if name == "failed":
                raise Boom

    async def main():
        with fs.transaction if is_nested else contextlib.nullcontext():
            await asyncio.gather(*map(write, ["failed", "good", "plain"]))
            assert bool(fs.ls(root)) != is_nested

    asyncio.run(main())
    assert fs.ls(root) == [f"{root}/good", f"{root}/plain"]


def test_a_context_that_outlives_a_transaction_writes_for_itself(make_fs, root, elsewhere):
    fs = make_fs()
    transaction, context = fs.start_transaction(), contextvars.copy_context()
    elsewhere(transaction.complete, False)
    context.run(fs.pipe, f"{root}/a", b"")
    fs.pipe(f"{root}/b", b"")
    assert fs.ls(root) == [f"{root}/a", f"{root}/b"]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_file_that_another_thread_is_writing_appears_when_closed(make_fs, root, joining, compression):
    fs = make_fs()
    with fs.transaction:
        file = joining(lambda: fs.open(f"{root}/a", "w", compression=compression))
        file.write("one ")
    assert fs.ls(root) == []
    with file:
        file.write("two")
    assert fs.read_text(f"{root}/a", compression=compression) == "one two"


@pytest.mark.parametrize("commit", [True, False])
def test_a_write_that_outlasts_the_transaction_shares_its_outcome(
    make_fs, root, joining, monkeypatch, commit
):
    fs, stage = make_fs(), ObjectUpload.stage
    transaction = fs.start_transaction()

    def stage_after_the_end(upload):
        transaction.complete(commit)
        return stage(upload)

    monkeypatch.setattr(ObjectUpload, "stage", stage_after_the_end)
    joining(fs.pipe, f"{root}/late", b"1")
    assert fs.exists(f"{root}/late") == commit
    assert not transaction.files


def test_a_file_that_an_exception_cut_short_is_not_committed_with_the_rest(make_fs, root):
    with (fs := make_fs()).transaction:
        fs.open(f"{root}/whole", "wb").write(b"1")
        with contextlib.suppress(Boom), gzip.GzipFile(fileobj=fs.open(f"{root}/half", "wb"), mode="wb"):
            raise Boom
    assert fs.ls(root) == [f"{root}/whole"]


@pytest.mark.parametrize("has_its_own", [True, False])
def test_a_signal_handler_does_not_join_the_transaction_that_it_interrupts(make_fs, root, has_its_own):
    def save_and_leave(number, frame):
        signal.signal(number, signal.SIG_DFL)
        with fs.transaction if has_its_own else contextlib.nullcontext():
            fs.pipe(f"{root}/piped", b"1")
            fs.write_text(f"{root}/written", "1")
            assert fs.exists(f"{root}/piped") != has_its_own
        raise SystemExit

    fs = make_fs()
    signal.signal(signal.SIGUSR1, save_and_leave)
    with contextlib.suppress(SystemExit), fs.transaction:
        fs.pipe(f"{root}/rolled back", b"1")
        signal.raise_signal(signal.SIGUSR1)
    assert fs.ls(root) == [f"{root}/piped", f"{root}/written"]


@pytest.mark.parametrize("modes", ["wa", "aa", "wx"])
@pytest.mark.parametrize("name", ["a", "new"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_write_that_cannot_see_an_earlier_one_commits_nothing(fs, root, stored, modes, name, is_nested):
    def write_twice():
        for mode in modes:
            with fs.transaction if is_nested else contextlib.nullcontext():
                fs.pipe(f"{root}/other", b"1")
                with fs.open(f"{root}/{name}", mode) as file:
                    file.write("1")

    message = "File exists" if (modes, name) == ("wx", "a") else "This transaction has written it already"
    with pytest.raises(OSError, match=message), fs.transaction:
        write_twice()
    assert (fs.ls(root), stored()) == ([f"{root}/a"], b"old")


def test_an_append_may_follow_writes_that_change_nothing(fs, root, stored):
    with fs.transaction:
        fs.open(f"{root}/a", "wb").discard()
        fs.open(f"{root}/a", "ab").close()
        with fs.open(f"{root}/a", "ab") as file:
            file.write(b"er")
    assert stored() == b"older"
