"""Whether `close()` writes depends on how an exception is being handled, and not on who calls it."""

import asyncio
import bz2
import concurrent.futures
import contextlib
import gc
import gzip
import io
import json
import pickle
import sys
import time

import fsspec
import pytest

import warmfs
from warmfs import gfile
from warmfs.client.write import unclosed
from warmfs.client.write.upload import ObjectUpload
from warmfs.runtime.propagation import handling


class Boom(Exception):
    pass


class Closing:
    def __init__(self, close):
        self.close = close

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.close()


def fail():
    raise Boom


def in_finally(close):
    try:
        fail()
    finally:
        close()


def in_finally_past_another_clause(close):
    try:
        fail()
    except KeyError:
        pass
    finally:
        with contextlib.suppress(OSError):
            close()


def in_finally_after_a_clause_that_raises(close):
    try:
        fail()
    except Boom:
        raise Boom from None
    finally:
        close()


def in_a_clause_of_a_finally(close):
    try:
        fail()
    finally:
        try:
            {}["key"]
        except KeyError:
            close()


def in_own_exit(close):
    with Closing(close):
        fail()


def in_a_clause_of_own_exit(close):
    with Closing(lambda: in_except(close)):
        fail()


def in_an_exit_called_by_hand(close):
    try:
        fail()
    except Boom:
        Closing(close).__exit__(*sys.exc_info())


def in_an_exit_stack(close):
    with contextlib.ExitStack() as stack:
        stack.callback(close)
        fail()


def in_an_exit_stack_whose_callback_fails(close):
    with contextlib.ExitStack() as stack:
        stack.callback(close)
        stack.callback(fail)


def in_an_exit_stack_closed_by_own_exit(close):
    stack = contextlib.ExitStack()
    stack.enter_context(Closing(close))
    with Closing(stack.close):
        fail()


def in_finally_of_a_context_manager(close):
    @contextlib.contextmanager
    def closing():
        try:
            yield
        finally:
            close()

    with closing():
        fail()


def in_an_abandoned_generator(close):
    def rows():
        try:
            yield
        finally:
            close()

    next(generator := rows())
    generator.close()


def in_finally_of_a_cancelled_task(close):
    async def work():
        try:
            asyncio.current_task().cancel()
            await asyncio.sleep(1)
        finally:
            await asyncio.sleep(0)
            close()

    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(work())


def in_except(close):
    try:
        fail()
    except (KeyError, Boom) as error:
        error.__traceback__ = None
        close()


def in_bare_except_that_raises(close):
    try:
        fail()
    except:
        close()
        raise


def in_except_star(close):
    try:
        fail()
    except* Boom:
        close()


def in_except_inside_blocks(close):
    try:
        with contextlib.nullcontext():
            try:
                fail()
            except Boom:
                close()
    finally:
        close()


def in_blocks_inside_except(close):
    try:
        fail()
    except Boom:
        try:
            pass
        finally:
            with Closing(close):
                pass


def in_finally_after_the_catch(close):
    try:
        fail()
    except Boom:
        pass
    finally:
        close()


def in_except_of_a_context_manager(close):
    @contextlib.contextmanager
    def catching():
        try:
            yield
        except Boom:
            close()

    with catching():
        fail()


def in_an_exit_stack_that_has_suppressed(close):
    with contextlib.ExitStack() as stack:
        stack.callback(close)
        stack.enter_context(contextlib.suppress(Boom))
        fail()


DISCARDING = [
    *(in_finally, in_finally_past_another_clause, in_finally_after_a_clause_that_raises),
    *(in_a_clause_of_a_finally, in_own_exit, in_a_clause_of_own_exit, in_an_exit_called_by_hand),
    *(in_an_exit_stack, in_an_exit_stack_whose_callback_fails, in_an_exit_stack_closed_by_own_exit),
    *(in_finally_of_a_context_manager, in_an_abandoned_generator, in_finally_of_a_cancelled_task),
]
WRITING = [
    *(in_except, in_bare_except_that_raises, in_except_star, in_except_inside_blocks),
    *(in_blocks_inside_except, in_finally_after_the_catch, in_except_of_a_context_manager),
    in_an_exit_stack_that_has_suppressed,
]
OPENERS = {
    "bytes": lambda url: warmfs.open(url, "wb"),
    "text": lambda url: warmfs.open(url, "w"),
    "gzip": lambda url: warmfs.open(url, "w", compression="gzip"),
    "stock wrappers": lambda url: io.TextIOWrapper(io.BufferedWriter(warmfs.open(url, "wb"))),
    "fsspec": lambda url: fsspec.open(url, "w").open(),
    "gfile": lambda url: gfile.GFile(url, "w"),
}


@pytest.fixture
def url(root):
    warmfs.filesystem("memory").pipe(f"{root}/a", b"old")
    return f"warm+memory://{root}/a"


def stored(url):
    data = warmfs.filesystem("memory").cat(url)
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def begin(opener, url):
    file = OPENERS[opener](url)
    file.write(b"ha" if opener == "bytes" else "ha")
    return file


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("place", DISCARDING + WRITING)
def test_a_close_discards_while_an_exception_is_on_its_way_out(url, opener, place, caplog):
    with contextlib.suppress(Boom):
        place(begin(opener, url).close)
    assert stored(url) == (b"ha" if place in WRITING else b"old")
    assert caplog.text.count("Nothing was written") == (place in DISCARDING)


@pytest.mark.parametrize("place", DISCARDING + WRITING)
@pytest.mark.parametrize("is_closed", [True, False])
def test_a_whole_file_is_written_anywhere(url, place, is_closed):
    with contextlib.suppress(Boom):
        place(lambda: begin("gzip", url).close() if is_closed else begin("gzip", url).flush())
    assert stored(url) == b"ha"


@pytest.mark.parametrize("place", [in_finally, in_own_exit, in_except])
def test_an_emergency_save_that_fails_is_discarded(url, place):
    with contextlib.suppress(Boom):
        place(lambda: in_finally(begin("bytes", url).close))
    assert stored(url) == b"old"


@pytest.mark.parametrize("opener", ["bytes", "gzip"])
def test_a_finished_file_that_is_collected_during_another_failure_is_written(url, opener):
    cycle = [begin(opener, url)]
    cycle.append(cycle)
    del cycle
    with contextlib.suppress(Boom):
        in_finally(gc.collect)
    assert stored(url) == b"ha"


@pytest.mark.parametrize("ending", ["finally", "shielded", "except", "dropped", "failed", "cancelled"])
def test_an_asynchronous_file_follows_the_same_rule(url, ending):
    async def write():
        file = await warmfs.filesystem("memory", asynchronous=True).open_async(url, "wb")
        await file.write(b"ha")
        try:
            if ending != "dropped":
                raise asyncio.CancelledError if ending == "cancelled" else Boom
        except Boom:
            if ending == "except":
                await file.close()
            raise
        finally:
            if ending in ("finally", "shielded"):
                await (file.close() if ending == "finally" else asyncio.shield(file.close()))

    with contextlib.suppress(Boom, asyncio.CancelledError):
        asyncio.run(write())
    gc.collect()
    assert stored(url) == (b"ha" if ending in ("except", "dropped") else b"old")


@pytest.mark.parametrize("opener", ["bytes", "text", "gzip"])
@pytest.mark.parametrize("fails", [True, False])
def test_a_file_that_only_a_compiled_call_holds_shares_its_fate(url, opener, fails, caplog):
    def lines():
        yield b"ha" if opener == "bytes" else "ha"
        if fails:
            raise Boom

    with contextlib.suppress(Boom):
        OPENERS[opener](url).writelines(lines())
    assert stored(url) == (b"old" if fails else b"ha")
    assert caplog.text.count("Nothing was written") == fails
    assert sys.gettrace() is None


def test_a_pickle_that_fails_part_way_is_not_published(url):
    with pytest.raises(TypeError, match="generator"):
        pickle.dump([bytes(100_000), (each for each in ())], warmfs.open(url, "wb"))
    assert stored(url) == b"old"
    assert (pickle.dump(1, warmfs.open(url, "wb")), pickle.loads(stored(url))) == (None, 1)


def test_a_dropped_file_is_not_blamed_for_a_later_failure_in_its_statement(url):
    def save(fails):
        if fails:
            raise Boom
        file = warmfs.open(url, "wb")
        file.write(b"new")

    with pytest.raises(TypeError):
        len(warmfs.open(url, "wb").write(b"ha"))
    assert stored(url) == b"ha"
    with pytest.raises(Boom):
        list(map(save, [False, True]))
    assert stored(url) == b"new"


def test_a_signal_handler_may_drop_a_file_while_another_is_being_finished(url, monkeypatch):
    commit = ObjectUpload.commit

    def interrupted(upload):
        monkeypatch.undo()
        warmfs.open(f"{url}2", "wb").write(b"2")
        return commit(upload)

    monkeypatch.setattr(ObjectUpload, "commit", interrupted)
    warmfs.open(url, "wb").write(b"1")
    while unclosed._handed_off:  # It has interrupted warmfs, so another thread finishes it.
        time.sleep(0)
    assert (stored(url), stored(f"{url}2")) == (b"1", b"2")


# From Python 3.13, an outer wrapper says so if its inner one was finalized first, as over a local file.
MAY_COMPLAIN = pytest.mark.filterwarnings("ignore:Exception ignored.*TextIOWrapper")


@pytest.mark.parametrize("runner", ["call", "pool", "task"])
@pytest.mark.parametrize(
    "opener", ["bytes", "text", "gzip", pytest.param("stock wrappers", marks=MAY_COMPLAIN)]
)
@pytest.mark.parametrize("fails", [True, False])
def test_a_file_that_is_dropped_after_its_jobs_exception_was_caught_is_written(
    url, runner, opener, fails, caplog
):
    def job():
        file = begin(opener, url)
        try:
            fail()
        except Boom as error:
            kept = error  # The frame outlives the call either way.
        if fails:
            raise Boom(file.closed, kept.args)

    async def task():
        job()

    with contextlib.suppress(Boom), concurrent.futures.ThreadPoolExecutor() as pool:
        {"call": job, "pool": lambda: pool.submit(job).result(), "task": lambda: asyncio.run(task())}[
            runner
        ]()
    gc.collect()
    if opener != "stock wrappers":  # In a cycle, the inner one may be finalized before the outer one.
        assert stored(url) == b"ha"
    assert "the call that held it" not in caplog.text


def test_a_file_that_is_written_after_its_opener_has_failed_is_kept(url):
    def start():
        files.append(begin("bytes", url))
        raise Boom

    files = []
    with contextlib.suppress(Boom):
        start()
    files.pop().write(b"!")
    assert stored(url) == b"ha!"


@pytest.mark.parametrize("place", [in_finally, in_own_exit, in_except, in_finally_after_the_catch])
@pytest.mark.parametrize("is_whole", [True, False])
def test_another_thread_may_be_asked_to_close(url, place, is_whole):
    file = None if is_whole else begin("text", url)
    with contextlib.suppress(Boom), concurrent.futures.ThreadPoolExecutor() as pool:
        place(lambda: pool.submit((file or begin("text", url)).close).result())
    assert stored(url) == (b"ha" if is_whole or place in WRITING else b"old")


@pytest.mark.parametrize("fails", [True, False])
def test_a_task_may_close_on_a_thread(url, fails):
    async def write():
        file = warmfs.open(url, "wb")
        try:
            await asyncio.to_thread(file.write, b"ha")
            if fails:
                raise Boom
        finally:
            await asyncio.to_thread(file.close)

    with contextlib.suppress(Boom):
        asyncio.run(write())
    assert stored(url) == (b"old" if fails else b"ha")


def test_a_dump_that_fails_behind_a_stock_wrapper_is_not_published(url):
    try:
        json.dump([1, object()], io.TextIOWrapper(warmfs.open(url, "wb")))
    except TypeError:
        assert stored(url) == b"old"
    assert stored(url) == b"old"
    json.dump([1], io.TextIOWrapper(warmfs.open(url, "wb")))
    assert stored(url) == b"[1]"


@pytest.mark.parametrize("hook", ["trace", "profile"])
def test_a_debugger_or_profiler_hides_no_failure_and_goes_on(url, hook):
    def note(frame, event, details):
        if frame.f_code is dump.__code__:
            events.append(event)
        return note

    def dump():
        with contextlib.suppress(TypeError):
            pickle.dump([bytes(100_000), (each for each in ())], warmfs.open(url, "wb"))
        assert stored(url) == b"old"
        pickle.dump(1, warmfs.open(url, "wb"))

    events, get, install = [], getattr(sys, f"get{hook}"), getattr(sys, f"set{hook}")
    former = get()
    install(note)
    try:
        dump()
        assert get() is note
    finally:
        install(former)
    assert (pickle.loads(stored(url)), events[-1]) == (1, "return")
    assert "opcode" not in events


def test_a_file_outlives_a_failure_whose_traceback_is_kept(url):
    def start():
        files.append(begin("bytes", url))
        raise Boom

    files = []
    with pytest.raises(Boom) as kept:
        start()
    files.pop().write(b"!")
    assert (stored(url), kept.type) == (b"ha!", Boom)


def test_a_file_in_a_variable_is_written_as_the_exception_of_its_function_is_dropped(url):
    def job():
        file = warmfs.open(url, "wb")
        file.write(b"ha")
        raise Boom

    with contextlib.suppress(Boom):
        job()
    assert stored(url) == b"ha"


def test_a_dump_that_fails_inside_a_function_is_not_published(url):
    def save():
        json.dump([1, object()], warmfs.open(url, "w"))

    with contextlib.suppress(TypeError):
        save()
    gc.collect()
    assert stored(url) == b"old"


def test_a_call_may_be_handed_two_files(url):
    with contextlib.suppress(TypeError):
        divmod(begin("bytes", url), begin("bytes", f"{url}2"))
    assert (stored(url), sys.gettrace()) == (b"old", None)
    assert not warmfs.filesystem("memory").exists(f"{url}2")


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
@pytest.mark.parametrize("mode", ["wb", "w"])
def test_fsspecs_local_copy_is_not_uploaded_after_an_exception(url, tmp_path, cache, mode, caplog):
    def write(then):
        with fsspec.open(f"{cache}::{url}", mode, **{cache: {"cache_storage": str(tmp_path)}}) as file:
            file.write(b"ha" if mode == "wb" else "ha")
            then()

    with pytest.raises(Boom):
        write(fail)
    assert (stored(url), caplog.text.count("Nothing was written")) == (b"old", 1)
    with pytest.raises(Boom):
        in_own_exit(lambda: write(int))
    assert stored(url) == b"ha"


@pytest.mark.parametrize("closer", DISCARDING + WRITING)
def test_fsspecs_local_copy_is_closed_by_the_same_rule(url, tmp_path, closer):
    cached = fsspec.filesystem("simplecache", fs=warmfs.filesystem("memory"), cache_storage=str(tmp_path))

    def write(data):
        file = cached.open(url, "wb")
        file.write(data)
        return file

    with contextlib.suppress(Boom):
        closer(write(b"ha").close)
    assert stored(url) == (b"ha" if closer in WRITING else b"old")
    with contextlib.suppress(Boom):
        closer(lambda: write(b"whole").close())
    assert stored(url) == b"whole"


def test_fsspecs_local_copies_of_many_files_are_not_uploaded_after_an_exception(url, tmp_path):
    def write(then):
        with fsspec.open_files([f"simplecache::{url}"], "wb", cache_storage=str(tmp_path)) as (file,):
            file.write(b"ha" * 10_000)
            then()

    with pytest.raises(Boom):
        write(fail)
    assert stored(url) == b"old"
    write(int)
    assert stored(url) == b"ha" * 10_000


WRAPPERS = {
    "buffered": lambda file: io.BufferedWriter(file),
    "twice": lambda file: io.BufferedWriter(io.BufferedWriter(file)),
    "bz2": lambda file: bz2.BZ2File(file, "wb"),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("holder", ["nobody", "with", "fsspec", "gzip"])
def test_a_wrapper_that_is_dropped_by_a_failing_call_publishes_nothing(url, wrapper, holder):
    def dump(value):
        if holder in ("with", "fsspec"):
            with (warmfs.open if holder == "with" else fsspec.open)(url, "wb") as file:
                pickle.dump(value, WRAPPERS[wrapper](file))
        else:
            compression = "gzip" if holder == "gzip" else None
            pickle.dump(value, WRAPPERS[wrapper](warmfs.open(url, "wb", compression=compression)))

    with contextlib.suppress(TypeError):
        dump([bytes(100_000), (each for each in ())])
    assert stored(url) == b"old"
    dump(1)
    assert pickle.loads(bz2.decompress(stored(url)) if wrapper == "bz2" else stored(url)) == 1


def test_a_buffer_whose_text_wrapper_was_dropped_still_closes_the_file(url):
    with io.BufferedWriter(warmfs.open(url, "wb")) as file:
        json.dump(1, io.TextIOWrapper(file))
    assert stored(url) == b"1"


def test_a_file_in_a_list_is_written_like_one_in_a_variable(url):
    def job():
        files = []
        files.append(warmfs.open(url, "wb"))
        files[0].write(b"ha")
        raise Boom

    def dump():
        [].append(json.dump([1, object()], warmfs.open(url, "w")))

    for work, content in [(dump, b"old"), (job, b"ha")]:
        with contextlib.suppress(Boom, TypeError):
            work()
        gc.collect()
        assert stored(url) == content


@pytest.mark.parametrize(
    "wrap", [io.BufferedWriter, lambda file: gzip.GzipFile("", "wb", 1, file)], ids=["io", "gzip"]
)
def test_wrappers_in_a_reference_cycle_are_flushed_before_the_file_is_written(url, wrap, monkeypatch):
    def drop_in_a_cycle(file):
        cycle = [file, wrapper := wrap(file)]
        wrapper.write(b"ha")
        cycle.append(cycle)

    callbacks, failures = gc.callbacks.copy(), []
    monkeypatch.setattr(sys, "unraisablehook", lambda failure: failures.append(str(failure.exc_value)))
    drop_in_a_cycle(warmfs.open(url, "wb"))
    gc.collect()
    # A newer Python's `GzipFile` itself loses what it holds, so the old object must stay.
    is_lost = "lost gzip_file" in failures
    assert set(failures) <= {"lost gzip_file"}
    assert (stored(url), gc.callbacks) == (b"old" if is_lost else b"ha", callbacks)


def test_a_file_that_a_library_drops_in_its_own_handler_is_discarded(begin, stored, monkeypatch):
    file = begin()
    monkeypatch.setattr(handling, "is_in_cpp_handler", lambda: True)
    del file
    assert stored() == b"old"
