"""SIGTERM in one process. integration/checkpoint has ranks and loaders."""

import errno
import os
import signal
import threading

import pytest

from tests.helpers import WAIT, in_threads, start_fork


@pytest.fixture(autouse=True)
def heard():
    """The signals that have reached the handler that the program had before."""
    signals = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    yield signals
    signal.signal(signal.SIGTERM, before)


def preempt(preemption, step, state, **details):
    signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        preemption.end_step(step, state, **details)


def test_a_step_without_a_signal_costs_nothing(manager, requests):
    with manager.save_on_preemption() as preemption:
        preemption.end_step(1, lambda: 1 / 0)
    assert requests.made == []


def test_the_step_is_saved_before_the_earlier_handler_runs(manager):
    seen = []
    signal.signal(signal.SIGTERM, earlier := lambda *_: seen.append(manager.steps()))
    with manager.save_on_preemption() as preemption:
        preempt(preemption, 7, lambda: {"a": 1}, metrics={"loss": 2})
    assert (manager.restore(), manager.metrics(), seen) == ({"a": 1}, {"loss": 2}, [[7]])
    assert signal.getsignal(signal.SIGTERM) is earlier


@pytest.mark.parametrize(("step", "steps"), [(1, [1]), (2, [1, 2])])
def test_the_background_save_is_finished(manager, requests, step, steps):
    signalled = threading.Event()
    requests.before = lambda *_: signalled.wait(WAIT)
    with manager.save_on_preemption() as preemption:
        manager.save(1, "first", wait=False)
        signalled.set()
        preempt(preemption, step, "second")
    assert (manager.steps(), manager.restore(1)) == (steps, "first")


def test_a_step_whose_background_save_failed_is_saved_again(manager, requests):
    def fail_once(kind, name):
        if kind == "put":
            requests.before = None
            raise OSError(errno.ENOSPC, "Full")

    requests.before = fail_once
    with manager.save_on_preemption() as preemption:
        manager.save(1, "first", wait=False)
        preempt(preemption, 1, "again")
    assert manager.restore(1) == "again"


def test_a_signal_after_the_last_step_is_passed_on(manager, heard):
    with manager.save_on_preemption() as preemption:
        preemption.end_step(1, "state")
        signal.raise_signal(signal.SIGTERM)
        assert heard == []
    assert heard == [signal.SIGTERM]


def test_a_handler_that_another_library_puts_back_passes_signals_on(manager, heard):
    with manager.save_on_preemption():
        ours = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, ours)
    signal.raise_signal(signal.SIGTERM)
    assert heard == [signal.SIGTERM]


def test_a_forked_child_has_no_part_in_it(manager):
    def child():
        preemption.end_step(1, "the child's")
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with manager.save_on_preemption() as preemption:
        os.kill(os.getpid(), signal.SIGTERM)
        start_fork(child)()
        preempt(preemption, 1, "the parent's")


def test_mistakes_are_refused_before_any_signal(manager):
    with pytest.raises(RuntimeError, match="main thread"):
        in_threads(1, lambda _: manager.save_on_preemption())
    with manager.save_on_preemption() as preemption:
        with pytest.raises(TypeError, match="'metric'"):
            preemption.end_step(1, {}, metric={})
        with pytest.raises(TypeError, match="A step is an integer"):
            preemption.end_step({}, 1)
        with pytest.raises(TypeError, match="Cannot save"):
            preemption.end_step(1, {"lock": threading.Lock()})
