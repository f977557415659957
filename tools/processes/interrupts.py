"""A real SIGINT for a child process, sent as one of its requests arrives. Then the server may turn bad."""

import functools
import itertools
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from tools.fault_proxy import FaultProxy, Forward, Request, Response, error
from tools.processes.sites import PATIENCE_SECONDS, Site, check, expect_progress, wait_for_child
from tools.processes.transfers import Transfers

MOST_MILLISECONDS = {"interrupts": 1000, "exits": 3000}

_SERVERS = ("healthy", "slow", "stalled", "refusing")
_SLOW_SECONDS = 0.5
_STALL_SECONDS = 20  # Less than a request takes to time out.


class _Rehearsal(NamedTuple):
    requests: int
    harmless: int  # So many of them change nothing that a user can read.
    outcome: dict[str, int]


def run(
    site: Site,
    count: int,
    *,
    exits: bool = False,
    kinds: Sequence[str] = (),
    servers: Sequence[str] = _SERVERS,
) -> dict[str, int]:
    """The child goes on, as a notebook does, and the server recovers. Or else it `exits`, as a script does.

    Every transfer meets every server once, before any does again.
    """
    logging.getLogger("warmfs").setLevel(logging.ERROR)  # Each discarded write is a warning.
    trial = _Trial(site)
    cases = list(itertools.product(kinds or trial.transfers.kinds, servers))
    site.random.shuffle(cases)
    slowest = dict.fromkeys(servers, 0)
    for kind, server in itertools.islice(itertools.cycle(cases), count):
        expect_progress()
        slowest[server] = max(slowest[server], round(1000 * trial.interrupt(kind, server, exits=exits)))
    return {"signals": count, **{f"most ms if {server}": ms for server, ms in slowest.items()}}


class _Trial:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._proxy = FaultProxy(site.server).__enter__()
        self.transfers = Transfers(site, self._proxy.url)
        self._rehearse = functools.cache(self._rehearse_anew)

    def interrupt(self, kind: str, server: str, *, exits: bool) -> float:
        """Returns the seconds from the signal until the child had control again, or had exited."""
        transfers, has_disk = self.transfers, self._site.random.random() < 0.3
        rehearsal = self._rehearse(kind)
        moment = self._site.random.randrange(rehearsal.requests)
        case = f"Ctrl-C at request {moment + 1} of {kind}, with a {server} server{' and a disk' * has_disk}"
        transfers.set_up(kind)
        contents, names = transfers.contents(), transfers.names()

        seconds = self._run_child(kind, server, moment, case, has_disk=has_disk, exits=exits)
        if 1000 * seconds >= MOST_MILLISECONDS["exits" if exits else "interrupts"]:
            print(f"{case}, took {seconds:.2f} s", file=sys.stderr)

        now, is_harmless = transfers.contents(), moment < rehearsal.harmless
        for name in {*contents, *now}:
            allowed = [contents.get(name), *([] if is_harmless else [rehearsal.outcome.get(name)])]
            check(now.get(name) in allowed, f"{case}, changed {name}")
        if not (exits and server in ("stalled", "refusing")):  # It is gone before it can reach the server.
            left = [name for name in transfers.names() - names if is_harmless or name.endswith(".part")]
            check(not left, f"{case}, left {left}")
        return seconds

    def _run_child(
        self, kind: str, state: str, moment: int, case: str, *, has_disk: bool, exits: bool
    ) -> float:
        record = self._site.folder / "landing"
        record.write_text("no place")
        from_child, to_parent = os.pipe()
        from_parent, to_child = os.pipe()
        if (child := os.fork()) == 0:
            signal.alarm(PATIENCE_SECONDS // 2)  # A child that hangs ends before its parent does.
            os.read(from_parent, 1)
            fs = self.transfers.filesystem(has_disk=has_disk)
            _until_interrupted(
                lambda: getattr(self.transfers, kind)(fs), lambda: os.write(to_parent, b"."), record
            )
            if not exits:
                os.write(to_parent, b"!")
                os.read(from_parent, 1)
                check(self.transfers.is_working(fs), f"{case}, broke the filesystem")
                _wait_for_clean_ups()
            sys.exit()
        os.close(to_parent)
        server = _Server(child, state, moment)
        self._route(server.answer)
        os.write(to_child, b"!")
        while os.read(from_child, 1) == b".":
            server.interrupt()  # The transfer took fewer requests than its rehearsal did.
        seconds = time.monotonic() - server.interrupted_at
        server.recover()
        os.write(to_child, b"!")
        case = f"{case}, landing in\n{record.read_text()}\n"
        wait_for_child(child, case)
        check(seconds < _STALL_SECONDS, f"{case}, waited for the server")
        server.drain()
        for descriptor in (from_child, from_parent, to_child):
            os.close(descriptor)
        return seconds

    def _rehearse_anew(self, kind: str) -> _Rehearsal:
        transfers, turn, were_harmless = self.transfers, threading.Lock(), []
        transfers.set_up(kind)
        before = transfers.contents()

        def watch(request: Request, forward: Forward) -> Response:
            with turn:
                response = forward(request)
                were_harmless.append(kind not in transfers.OF_MANY_FILES and transfers.contents() == before)
            return response

        self._route(watch)
        getattr(transfers, kind)(transfers.filesystem(has_disk=False))
        with turn:
            return _Rehearsal(len(were_harmless), sum(were_harmless), transfers.contents())

    def _route(self, fault) -> None:
        self._proxy.reset()
        self._proxy.spoil(fault)


def _until_interrupted(transfer: Callable[[], None], tell_of_end: Callable[[], object], record: Path) -> None:
    """Where the signal lands is put on `record`, for a child that turns out to hang."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        places = [f"{each.f_code.co_filename}:{line}" for each, line in traceback.walk_stack(frame)]
        record.write_text("\n".join(places))
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        transfer()
        tell_of_end()
        while True:
            time.sleep(0.01)
    except KeyboardInterrupt:
        pass


def _wait_for_clean_ups() -> None:
    for thread in threading.enumerate():
        if thread.name == "warmfs-clean-up":
            thread.join()


class _Server:
    """Acts on requests in the order of their arrival, even on those whose senders have hung up."""

    def __init__(self, child: int, state: str, moment: int) -> None:
        self._child = child
        self.interrupted_at = 0.0
        self._state = state
        self._moment = moment
        self._lock = threading.RLock()  # Guards the list and the time.
        self._answered: list[threading.Event] = []
        self._is_well = threading.Event()

    def answer(self, request: Request, forward: Forward) -> Response | None:
        with self._lock:
            earlier = self._answered[-1:]
            is_affected = len(self._answered) >= self._moment
            self._answered.append(answered := threading.Event())
        try:
            if is_affected:
                self.interrupt()
                if self._state == "refusing" and not self._is_well.is_set():
                    return error(503, "SlowDown")(request, forward)
                self._is_well.wait({"slow": _SLOW_SECONDS, "stalled": _STALL_SECONDS}.get(self._state, 0))
            for each in earlier:
                each.wait()
            return forward(request)
        finally:
            answered.set()

    def interrupt(self) -> None:
        with self._lock:
            if not self.interrupted_at:
                self.interrupted_at = time.monotonic()
                os.kill(self._child, signal.SIGINT)

    def recover(self) -> None:
        self._is_well.set()

    def drain(self) -> None:
        for each in self._answered:
            each.wait()
