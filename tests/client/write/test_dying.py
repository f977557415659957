"""Files that are still open when their thread or process ends."""

import gc
import threading

import pytest

import warmfs
from tests.client.write.programs import LATE_PRELUDE, NAMES
from tests.helpers import start_fork


@pytest.mark.parametrize("ending", ["1 / 0", "terminate()"])
def test_a_program_that_an_exception_ends_publishes_only_what_it_began_afterwards(run_program, ending):
    script = f"""
atexit.register(begin("closed at exit").close)
atexit.register(lambda: begin("begun at exit"))
work({ending!r})
"""
    assert run_program(script) == (["begun at exit", "saved"], 4)


def test_the_first_file_may_be_a_workers_emergency_save(run_program):
    script = """
import concurrent.futures

with concurrent.futures.ThreadPoolExecutor() as pool:
    try:
        1 / 0
    finally:
        for file in list(pool.map(begin, "ab")):
            pool.submit(file.close)
"""
    assert run_program(script) == (["a", "b"], 0)


def test_a_finalizer_may_use_a_queue_as_the_interpreter_ends(run_program):
    script = """
import queue

class Recorder:
    def __init__(self):
        self.orders, self.file = queue.Queue(), open(f"{sys.argv[1]}/local", "w")

    def __del__(self):
        self.orders.put(None)
        self.orders.get()
        self.file.write("ha")
        self.file.close()

recorder = Recorder()
begin("a").close()
try:
    1 / 0
finally:
    recorder.orders.put(None)
"""
    assert run_program(script) == (["a", "local"], 0)


def test_a_task_may_start_its_feeder_before_it_opens_the_first_file(run_program):
    script = """
import asyncio

async def feed(lines):
    try:
        1 / 0
    finally:
        lines.put_nowait(None)

async def main():
    feeder = asyncio.create_task(feed(lines := asyncio.Queue()))
    with begin("a"):
        await lines.get()
        feeder.exception()

asyncio.run(main())
"""
    assert run_program(script) == (["a"], 0)


def test_a_thread_that_outlives_a_failed_program_finishes_its_file(run_program):
    script = """
def finish(file):
    threading.main_thread().join()
    file.write("")
    file.close()

threading.Thread(target=finish, args=[begin("a")]).start()
1 / 0
"""
    assert run_program(script) == (["a"], 0)


@pytest.mark.parametrize(
    ("ending", "result"),
    [("pass", (["a"], 0)), ("sys.exit(0)", (["a"], 0)), ("1 / 0", ([], 1)), ("terminate()", ([], 1))],
)
def test_a_thread_that_a_failed_program_has_fed_publishes_nothing(run_program, ending, result):
    script = f"""
import queue

def consume():
    with begin("a") as file:
        is_open.set()
        threading.main_thread().join()
        file.writelines(iter(lines.get, None))

lines, is_open = queue.Queue(), threading.Event()
threading.Thread(target=consume).start()
is_open.wait()
try:
    {ending}
finally:
    lines.put(None)
"""
    assert run_program(script) == result


def test_a_program_that_has_caught_its_feeders_exception_may_fail_later(run_program):
    script = """
import queue

def consume(file):
    with file:
        threading.main_thread().join()
        lines.get()

lines = queue.Queue()
threading.Thread(target=consume, args=[begin("a")]).start()
try:
    try:
        1 / 0
    finally:
        lines.put(None)
except ZeroDivisionError:
    sys.exit(1)
"""
    assert run_program(script) == (["a"], 0)


@pytest.mark.parametrize(("token", "result"), [("None", (["a"], 0)), ("''", ([], 1))])
def test_a_queue_may_have_been_in_use_before_the_first_file(run_program, token, result):
    """With `None` it is a semaphore, whose token is returned. With text it is a stream that `None` ends."""
    script = f"""
import queue

def work():
    with file:
        for _ in iter(items.get, None):
            pass
        items.put(None)

items = queue.Queue()
items.put({token})
if {token} is None:
    items.get()
file = begin("a")
(thread := threading.Thread(target=work)).start()
try:
    1 / 0
finally:
    items.put(None)
    thread.join()
"""
    assert run_program(script) == result


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_of_multiprocessing_publishes_only_if_it_ends_well(run_program, method):
    script = f"""
if __name__ == "__main__":
    for prefix, ending in [("good ", "pass"), ("failed ", "1 / 0"), ("stopped ", "terminate()")]:
        multiprocessing.get_context({method!r}).Process(target=work, args=[ending, prefix]).start()
"""
    written = ["failed saved", *(f"good {name}" for name in [*NAMES, "saved"]), "stopped saved"]
    assert run_program(script) == (written, 6)


def test_a_child_that_exits_by_choice_loses_no_file_of_any_kind(run_program):
    script = """
def leave():
    ours, local = begin("ours"), open(f"{sys.argv[1]}/local", "w")
    local.write("ha")
    sys.exit(0)

multiprocessing.get_context("fork").Process(target=leave).start()
"""
    assert run_program(script) == (["local", "ours"], 0)


def test_a_childs_thread_may_open_the_first_file_after_the_target_has_returned(run_program):
    script = """
def late():
    global kept
    threading.main_thread().join()
    kept = begin("a")

multiprocessing.get_context("fork").Process(target=lambda: threading.Thread(target=late).start()).start()
"""
    assert run_program(script) == (["a"], 0)


def test_a_daemon_thread_that_is_stopped_inside_a_with_block_publishes_nothing(run_program):
    script = """
def write():
    with begin("a.gz"):
        is_inside.set()
        threading.Event().wait()

is_inside = threading.Event()
threading.Thread(target=write, daemon=True).start()
is_inside.wait()
"""
    assert run_program(script) == ([], 1)


@pytest.mark.parametrize("start", ["threading.Thread(target=write).start()", "pool.submit(write)"])
def test_a_thread_that_ctrl_c_stops_the_program_waiting_for_publishes_nothing(run_program, start):
    script = f"""
import itertools
from concurrent.futures import ThreadPoolExecutor

def write():
    file = begin("a")
    is_open.set()
    main = threading.main_thread().ident
    while sys._current_frames()[main].f_code.co_name not in ("_shutdown", "join", "_wait_for_tstate_lock"):
        os.sched_yield()
    while not stops:  # One that comes just before the wait does not end it.
        signal.pthread_kill(main, signal.SIGINT)
        os.sched_yield()
    threading.Event().wait()

def stop(*_):
    if next(numbers) == 0:
        stops.append(None)
        raise KeyboardInterrupt

stops, numbers = [], itertools.count()
signal.signal(signal.SIGINT, stop)
is_open, pool, sys.unraisablehook = threading.Event(), ThreadPoolExecutor(), lambda _: None
{start}
is_open.wait()
"""
    assert run_program(script) == ([], 1)


def test_an_exit_handler_that_is_older_than_warmfs_may_still_write(run_program):
    script = """
atexit.register(lambda: file.write("a"))
file = fsspec.filesystem("warmfile").open(f"{sys.argv[1]}/a", "w")
file.write("h")
"""
    assert run_program(script, LATE_PRELUDE) == (["a"], 0)


def test_a_discard_at_exit_reaches_a_log_that_is_closed_at_exit(run_program, tmp_path):
    script = "import logging; logging.basicConfig(filename='log', filemode='w'); file = begin('a'); exit(3)"
    assert run_program(script) == ([], 0)
    assert "Nothing was written" in (tmp_path / "log").read_text()


def test_a_write_that_fails_after_the_logs_are_closed_is_still_reported(run_program):
    script = """
import errno, logging

def refuse(*given, **named):
    raise OSError(errno.ENOSPC, "No space left on device")

logging.basicConfig(filename="log", filemode="w")
file = begin("a")
os.replace = os.rename = os.link = refuse
"""
    assert run_program(script) == ([], 1)


def test_a_gzip_file_that_the_program_has_put_around_a_file_is_finished(run_program):
    script = "import gzip; (file := gzip.open(warmfs.open(f'{sys.argv[1]}/a.gz', 'wb'), 'wb')).write(b'ha')"
    assert run_program(script) == (["a.gz"], 0)


def test_a_thread_that_has_ended_is_not_taken_for_the_next_one_with_its_id(run_program):
    script = """
file = begin("a")
(writer := threading.Thread(target=lambda: file.buffer.write(b""))).start()
writer.join()
(other := threading.Thread(target=threading.Event().wait, daemon=True)).start()
writer._ident = other.ident
"""
    assert run_program(script) == (["a"], 0)


def test_a_forked_child_runs_none_of_its_parents_finalizers(run_program):
    script = """
import tempfile

with tempfile.TemporaryDirectory() as folder:
    (child := multiprocessing.get_context("fork").Process(target=work, args=["pass"])).start()
    child.join()
    if os.path.isdir(folder):
        begin("spared")
"""
    assert run_program(script) == (sorted([*NAMES, "saved", "spared"]), 0)


@pytest.mark.parametrize(
    "at_exit",
    [
        "atexit.register(remote.disconnect); import warmfs",
        "import warmfs; weakref.finalize(remote, remote.disconnect)",
        # As if that were the program's first finalizer, so that they all run before our exit handler.
        "from warmfs import api; weakref.finalize(remote, remote.disconnect)\n"
        "atexit.register(weakref.finalize._exitfunc)",
    ],
)
def test_an_unclosed_file_is_written_before_the_filesystem_underneath_disconnects(run_program, at_exit):
    script = """
import weakref
from fsspec.implementations.local import LocalFileSystem

class Remote(LocalFileSystem):
    protocol, is_connected = "remote", True

    def _open(self, *given, **named):
        assert self.is_connected
        return super()._open(*given, **named)

    def pipe_file(self, *given, **named):
        assert self.is_connected
        return super().pipe_file(*given, **named)

    def disconnect(self):
        self.is_connected = False
        with open(f"{sys.argv[1]}/disconnected", "w") as mark:
            mark.write("ha")

remote = Remote()
AT_EXIT
file = fsspec.filesystem("warm", fs=remote).open(f"{sys.argv[1]}/a", "w")
file.write("ha")
"""
    assert run_program(script.replace("AT_EXIT", at_exit), LATE_PRELUDE) == (["a", "disconnected"], 0)


def test_buffered_log_records_reach_a_file_that_is_written_before_logging_shuts_down(run_program):
    script = """
import logging.handlers
from fsspec.implementations.local import LocalFileSystem

remote = type("Remote", (LocalFileSystem,), {"protocol": "remote"})()
target = logging.StreamHandler(fsspec.filesystem("warm", fs=remote).open(f"{sys.argv[1]}/a", "w"))
target.terminator, log = "", logging.getLogger("program")
log.addHandler(logging.handlers.MemoryHandler(10, target=target))
log.error("h")
log.warning("a")
"""
    assert run_program(script, LATE_PRELUDE) == (["a"], 0)


def test_a_forked_child_that_dies_publishes_nothing(tmp_path):
    def work():
        file = warmfs.open(tmp_path / "a", "wb")
        file.write(b"ha")
        raise ValueError

    with pytest.raises(AssertionError, match="the child failed"):
        start_fork(work)()
    assert not list(tmp_path.iterdir())


@pytest.fixture
def die_after(monkeypatch):
    """Calls a function on a thread that an exception then ends."""

    def run(work, error=ValueError):
        def target():
            result = work()
            raise error(type(result))

        reported = []
        monkeypatch.setattr(threading, "excepthook", lambda failure: reported.append(failure.exc_type))
        (thread := threading.Thread(target=target)).start()
        thread.join()
        assert reported == [error]

    return run


@pytest.mark.parametrize("error", [ValueError, SystemExit])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_thread_that_dies_publishes_nothing(make_fs, root, die_after, caplog, error, compression):
    def begin():
        file = make_fs().open(f"{root}/a", "w", compression=compression)
        file.write("ha")
        return file

    die_after(begin, error)
    gc.collect()
    assert make_fs().ls(root) == []
    assert caplog.text.count(f"its thread ended with {error.__name__}") == 1


def test_whoever_closes_the_file_of_a_dead_thread_is_told(make_fs, root, die_after):
    files = []
    die_after(lambda: files.append(make_fs().open(f"{root}/a", "wb")))
    with pytest.raises(OSError, match="its thread ended with ValueError"):
        files[0].close()


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_file_that_was_lent_to_a_dying_thread_is_written_only_if_closed(
    make_fs, root, die_after, is_closed
):
    files = [make_fs().open(f"{root}/a", "wb")]
    die_after(lambda: files[0].write(b"ha"))
    if is_closed:
        files[0].close()
    files.clear()
    assert make_fs().exists(f"{root}/a") == is_closed


def test_threads_that_die_or_never_finish_publish_nothing_but_a_pool_catches_exceptions(run_program):
    script = """
import _thread, concurrent.futures, time

def job(name, fails=True):
    file = begin(name)
    assert not fails

def raw():
    global kept
    kept = begin("raw global")
    has_begun.release()
    job("raw local")

def endless():
    file = begin("daemon")
    has_begun.release()
    threading.Event().wait()

pool = multiprocessing.get_context("fork").Pool(1)
for name in ["good", "failed"]:
    pool.apply_async(job, [name, name == "failed"])
pool.close()
pool.join()

has_begun, sys.unraisablehook = threading.Semaphore(0), lambda _: None
_thread.start_new_thread(raw, ())
_thread.start_new_thread(lambda: (job("raw good", False), has_begun.release()), ())
has_begun.acquire()
has_begun.acquire()
while _thread._count():
    time.sleep(0)
threading.Thread(target=endless, daemon=True).start()
has_begun.acquire()
future = concurrent.futures.ThreadPoolExecutor().submit(job, "kept by its future")
future.exception()
"""
    assert run_program(script) == (["failed", "good", "kept by its future", "raw good"], 3)


@pytest.mark.parametrize(("ending", "written"), [("1 / 0", ["begun at exit"]), ("", ["a", "begun at exit"])])
def test_fsspecs_local_copy_is_closed_at_exit_by_the_same_rule(run_program, ending, written):
    script = f"""
import fsspec
cached = fsspec.filesystem("simplecache", target_protocol="warmfile", cache_storage=sys.argv[1] + "-copies")

def begin(name):
    file = cached.open(f"{{sys.argv[1]}}/{{name}}", "wb")
    file.write(b"ha")
    return file

atexit.register(begin("a").close)
atexit.register(lambda: begin("begun at exit").close())
{ending}
"""
    assert run_program(script) == (written, 2 - len(written))
