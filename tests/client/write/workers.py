"""What tests need to have one thread close a file while another cleans up."""

import contextlib
import functools
import itertools
import threading
import time

import pytest

from warmfs.runtime.interpreter import frames_of_other_threads
from warmfs.runtime.propagation import frames

either_ending = pytest.mark.parametrize(("divisor", "expected"), [(1, b"half"), (0, b"old")])


def catching():
    return contextlib.suppress(ZeroDivisionError)


def until_test_is_in(*names):
    while True:
        stack = frames.outwards(frames_of_other_threads()[threading.main_thread().ident])
        if any(frame.f_code.co_name in names for frame in itertools.islice(stack, 2)):
            return
        time.sleep(0)


until_joined = functools.partial(until_test_is_in, "join", "shutdown")


def started(target, *given):
    (thread := threading.Thread(target=target, args=given)).start()
    return thread
