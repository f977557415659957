"""Forks at the worst moments, which the random trials of `tools.processes` would seldom hit."""

import gc

from tests.helpers import in_threads, run_python, start_fork
from warmfs.runtime import forks
from warmfs.runtime.slots import Slots, Ticket


def test_garbage_is_not_finalized_in_a_child_before_the_locks_are_new():
    class Collecting:
        def after_fork(self):
            self.allocated = [[] for _ in range(10 * gc.get_threshold()[0])]

    class Garbage:
        def __del__(self):
            finalized.append(lock._lock is not inherited)

    forks.reset_in_children(_first := Collecting())
    lock, finalized = forks.Lock(), []
    inherited = lock._lock
    gc.collect()
    garbage = Garbage()
    garbage.itself = garbage
    del garbage

    def collect():
        assert gc.isenabled()
        gc.collect()
        assert finalized == [True]

    start_fork(collect)()
    assert gc.isenabled()


def test_one_failed_reset_does_not_stop_the_others():
    class Failing:
        def after_fork(self):
            raise ValueError

    def check():
        assert lock._lock is not inherited

    forks.reset_in_children(first := Failing())
    inherited = (lock := forks.Lock())._lock
    try:
        start_fork(check)()
    finally:
        first.after_fork = lambda: None  # A traceback could keep it alive.


def test_a_fork_leaves_the_collector_off_for_one_who_turned_it_off():
    def check():
        assert not gc.isenabled()

    gc.disable()
    try:
        start_fork(check)()
        check()
    finally:
        gc.enable()


def test_a_fork_waits_for_a_filesystem_that_is_importing_its_library(tmp_path):
    (tmp_path / "vendor.py").write_text("import __main__; __main__.begun.set(); __main__.forking.wait()")
    script = """
        import os, threading
        from tests.helpers import start_fork
        from warmfs.filesystems import MemoryFileSystem

        class Importing(MemoryFileSystem):
            class driver(MemoryFileSystem.driver):
                def make_store(self, *arguments):
                    import vendor
                    return super().make_store(*arguments)

        begun, forking = threading.Event(), threading.Event()
        os.register_at_fork(before=forking.set)
        threading.Thread(target=Importing).start()
        begun.wait()
        start_fork(Importing)()
    """
    result = run_python(script, PYTHONPATH=str(tmp_path))
    assert result.returncode == 0, result.stderr


def test_a_child_that_exits_does_not_flush_what_its_parent_is_writing_through_another_filesystem(tmp_path):
    script = """
        import os, sys, warmfs

        fs = warmfs.filesystem("warm", target_protocol="file")
        file = fs.open(f"{sys.argv[1]}/a", "wb", autocommit=False)
        file.write(b"once")
        file.close()
        if not os.fork():
            sys.exit()
        os.wait()
        file.commit()
    """
    result = run_python(script, tmp_path)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "a").read_bytes() == b"once"


def test_a_child_that_exits_does_not_end_the_session_of_the_filesystem_underneath():
    script = """
        import os, sys, warmfs
        from fsspec import AbstractFileSystem

        class Session(AbstractFileSystem):
            cachable = False

            def __del__(self, write=os.write):
                write(1, b"logged out ")

        fs = warmfs.filesystem("warm", fs=Session())
        if not os.fork():
            del fs
            sys.exit()
        os.wait()
        os._exit(0)
    """
    result = run_python(script)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


def test_a_child_can_give_back_a_slot_although_another_thread_was_at_them():
    slots, ticket = Slots(1), Ticket()
    assert slots.try_acquire(ticket)
    in_threads(1, lambda _: slots._lock.acquire())
    start_fork(lambda: slots.release(ticket))()


def test_a_child_does_not_close_a_lock_file_that_another_thread_has_just_closed(tmp_path):
    """A finalizer gives up the GIL to close its descriptor, and its object can still be found meanwhile."""
    script = """
        import os, sys, threading

        def close_and_wait(descriptor, close=os.close):
            close(descriptor)
            if threading.current_thread().name == "collecting":
                numbers.append(descriptor)
                is_closed.set()
                threading.Event().wait()

        os.close, numbers, is_closed = close_and_wait, [], threading.Event()
        import warmfs
        from warmfs.cache.disk.locks import LockFile
        from warmfs.runtime import forks

        (fs := warmfs.filesystem("memory", cache_dir=sys.argv[1])).pipe("a", b"a")
        fs.cat("a")
        (lock_file,) = (each for each in forks._registered.values() if isinstance(each, LockFile))
        threading.Thread(target=lock_file.__del__, name="collecting").start()
        is_closed.wait()
        os.dup2(1, numbers[0])
        if not os.fork():
            os.write(numbers[0], b"still open")
            os._exit(0)
        os.wait()
        os._exit(0)
    """
    assert run_python(script, tmp_path / "cache").stdout == "still open"
