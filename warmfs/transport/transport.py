"""One attempt at a request, and its reply.

`Transport.send` waits for a slot, sends the request, hedges it if it is a late read, and returns a `Reply`
once the head has come. The body waits on the connection until the caller says where it is to go.
"""

import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Self

from warmfs.errors import logger, printable
from warmfs.options import KIB, MIB, Options
from warmfs.runtime import forks, hashing
from warmfs.runtime.buffers import OnLanded, Target, allocate, scatter
from warmfs.runtime.cancellation import CHECK_SECONDS, raise_if_abandoned, raise_if_cancelled
from warmfs.runtime.loop import current_task, pause
from warmfs.runtime.slots import Slots, Ticket
from warmfs.runtime.stats import Stats
from warmfs.transport.interface import SMALL_BODY_BYTES, Exchange
from warmfs.transport.network import Network, Server, load_fallback
from warmfs.transport.retries import (
    HEDGE_POLL_SECONDS,
    MAX_HEDGES,
    SLOWEST_BYTES_PER_SECOND,
    BodyWatch,
    Hedging,
    Record,
    Retries,
    StallTimer,
    Transient,
    to_error,
)

MAX_REPLY_BYTES = 32 * MIB

SILENCE_SECONDS = 30.0
SLOW_OPERATION_SECONDS = 600.0  # Copying and completing may stay silent for minutes.

_THROTTLING = (429, 503)
_LAST_BYTES = 16 * KIB  # A server may act, late, on a body that lacks no more.
_MAX_SERVERS = 64
_LARGE_ON_THREADS = 16  # More only fight for the GIL, which Python's ssl hands over for each record.

Payload = memoryview | Sequence[memoryview]

# The path and query of this task's latest request. It may be signed, and an error reply may repeat it.
sent_target: ContextVar[str] = ContextVar("warmfs_sent_target", default="")


class Transport:
    """The connections and request slots of one filesystem."""

    def __init__(self, network: Network, options: Options, stats: Stats) -> None:
        self._network = network
        self._verify = network.trusted()
        self._options = options
        self._stats = stats
        self.record = Record()
        stats.transport = options.chosen_transport
        if stats.transport == "requests" or network.has_proxies():
            load_fallback()  # Now, since the first request may come at exit, when nothing can be imported.
        self._most = options.small_concurrency
        is_crowded = stats.transport == "requests" and not options.max_concurrency
        self._slot_count = min(_LARGE_ON_THREADS, self._most) if is_crowded else options.concurrency
        self._light = self._slot_count / self._most  # The weight of a small request.
        # What a request is taken to weigh until its reply tells. It follows the latest one.
        self._guess = self._light
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        options, is_native = self._options, self._stats.transport == "native"
        server = functools.partial(Server, self._network, self._verify, is_native, self._most)
        self._server = functools.lru_cache(_MAX_SERVERS)(server)
        self._slots = Slots(self._slot_count)
        self._hedging = Hedging(options.clock, self._stats, self._slots.is_lowered)

    def retries(self, action: str, url: str) -> Retries:
        return Retries(self._options.clock, self._stats, self.record, action, url)

    async def send(
        self,
        method: str,
        url: str,
        headers: dict[str, str],
        body: Payload | None = None,
        *,
        silence: float | None = None,
    ) -> "Reply":
        """One attempt. `url` is sent exactly as given. Raises `Transient` if no reply comes."""
        scheme, _, rest = url.partition("://")
        host, _, target = rest.partition("/")
        sent_target.set(target)
        server, slots, pieces = self._server(f"{scheme}://{host}"), self._slots, as_pieces(body)
        sent, spelt = server.headers | headers, headers
        if not "".join(headers).islower():  # Azure keeps the case of some names.
            spelt = {name.lower(): name for name in headers}
            sent = {name: value for name, value in server.headers.items() if name not in spelt} | headers
        is_safe, ticket = method in ("GET", "HEAD"), Ticket(self._guess if method == "GET" else self._light)
        if body is not None or method in ("PUT", "POST", "PATCH"):
            size = sum(map(len, pieces))
            if "content-length" not in spelt:
                sent["content-length"] = str(size)
            if size > SMALL_BODY_BYTES or silence:
                ticket.weight = 1
        is_read = method == "HEAD" or (is_safe and ("range" in spelt or "x-ms-range" in spelt))
        hedging = self._hedging if is_read and self._options.hedge_reads else None
        usual = self._network.silence_seconds or SILENCE_SECONDS
        silence = max(silence, usual) if silence else usual  # A slow operation that is cut starts over.
        request = method, "/" + target, sent, pieces
        racers: list[Exchange] = []
        try:
            if not slots.try_acquire(ticket):
                await slots.acquire(ticket)
            if time.monotonic() >= server.resolve_at:
                await server.resolve()
            raise_if_cancelled()
            task, started = current_task(), self._hedging.now()
            self._stats.counts.requests += 1
            racers.append(exchange := server.route.send(*request))
            if hedging:
                hedging.note_read()
            if not exchange.poll(task.loop.port, task.token, 0):
                await pause()
            if not exchange.status:  # A small body that is late is not waited for.
                exchange = await self._race(server, request, racers, silence, hedging, started)
            check = raise_if_cancelled if is_safe else raise_if_abandoned
            reply = Reply(exchange, slots, ticket, silence, check)
            racers.remove(exchange)
            weight, server.has_answered = ticket.weight, True
            self._stats.note_reply(waited := self._hedging.now() - started, is_read=is_safe)
            if logger.isEnabledFor(logging.DEBUG):
                _log_reply(method, f"{server.label}/{target}", sent, reply.status, waited)
            if is_safe:
                reply.hedging = hedging
            if method == "GET":
                length = reply.headers.get("content-length", "")
                is_small = length.isdecimal() and int(length) <= SMALL_BODY_BYTES
                weight = self._guess = self._light if is_small else 1
            slots.note_answer(ticket, weight, is_throttled=reply.status in _THROTTLING)
            return reply
        except BaseException:
            slots.release(ticket)
            raise
        finally:
            for loser in racers:
                loser.close()

    async def _race(
        self,
        server: Server,
        request: tuple[str, str, Mapping[str, str], Sequence[memoryview]],
        racers: list[Exchange],
        silence: float,
        hedging: Hedging | None,
        sent_at: float,
    ) -> Exchange:
        """Watch a request that is late. Returns the first to be answered; the open ones are in `racers`."""
        task, first, timer, hedges = current_task(), racers[0], StallTimer(silence), 0
        while True:
            for exchange in racers.copy():
                is_over = exchange.poll(task.loop.port, task.token, 0)
                if exchange.status:
                    if hedging and exchange is not first:
                        hedging.note_win(hedges, hedging.now() - sent_at)
                    return exchange
                if is_over and (failure := exchange.failure):
                    if exchange.is_reused:  # A gateway forgets all together, and retries would run out.
                        server.route.drop_idle()
                    if len(racers) == 1:
                        raise to_error(failure, server.label, server.has_answered)
                    exchange.close()
                    racers.remove(exchange)
            is_sending = racers[0].unsent > _LAST_BYTES
            (raise_if_cancelled if is_sending or request[0] in ("GET", "HEAD") else raise_if_abandoned)()
            if moved := racers[0].moved:  # Connecting has a time-out of its own.
                timer.silence = (self._network.silence_seconds or SILENCE_SECONDS) if is_sending else silence
                timer.check(moved, server.label)
            may_hedge = hedging is not None and hedges < MAX_HEDGES
            if may_hedge and hedging and hedging.allows(hedging.now() - sent_at):
                sent_at, hedges = hedging.now(), hedges + 1
                self._stats.counts.requests += 1
                racers.append(server.route.send(*request))
            else:
                await pause(HEDGE_POLL_SECONDS if may_hedge else CHECK_SECONDS)


class Reply:
    """A reply whose head has come. It holds a connection and a request slot until it is closed."""

    _exchange: Exchange | None = None
    _loaded: memoryview | None = None
    _timer: StallTimer | None = None
    _watch: BodyWatch | None = None
    hedging: Hedging | None = None  # If the request is a read that may be hedged.
    _slowest = SLOWEST_BYTES_PER_SECOND
    _received = 0  # Before the latest `receive`.
    landed = crc = 0  # Of that one, whether or not it has failed.
    has_ended = False  # The body, and properly.
    elsewhere: str | None = None  # Its host, if a redirect has led to one that was sent no credentials.

    def __init__(
        self, exchange: Exchange, slots: Slots, ticket: Ticket, silence: float, check: Callable[[], None]
    ) -> None:
        self._slots = slots
        self._ticket = ticket
        self._silence = silence
        self._check = check
        self.status = exchange.status
        self.headers = exchange.headers()  # The names are in lower case.
        self._exchange = exchange

    @property
    def has_trickled(self) -> bool:
        """Whether too little of the body has come for that to count as progress."""
        return self._received + self.landed < SLOWEST_BYTES_PER_SECOND * self._silence

    def headers_as_spelt(self) -> Mapping[str, str]:
        """The headers with their names as the server wrote them. Ask before the reply is closed."""
        from urllib3 import HTTPHeaderDict  # It is slow to import, and only Azure's store asks.

        names = self._exchange.spellings() if self._exchange else ()
        spelt = HTTPHeaderDict(self.headers)
        spelt.update((name, self.headers[name.lower()]) for name in names)
        return spelt

    def give_up_slot(self) -> None:
        """Call if the reply stays open while its holder does other things, which may need a slot."""
        self._slots.release(self._ticket)

    def watch_for_stalls(self, slowest: int) -> None:
        """Call if the body can be resumed anywhere. `receive` may then raise `Stalled`."""
        self._slowest = slowest
        self._watch = BodyWatch(self.hedging) if self.hedging else None

    def take(self) -> bytes | None:
        """The whole body, if it is small and here already. That closes the reply."""
        body = self._exchange.take() if self._exchange else None
        if body is not None:
            self.has_ended = True
            self.close()
        return body

    async def receive(
        self,
        start: int,
        end: int,
        targets: Sequence[Target],
        algorithm: str | None = None,
        crc: int = 0,
        on_landed: OnLanded | None = None,
    ) -> None:
        """Take the next bytes for those from `start` to `end`, or fewer if the body ends."""
        self._received, self.landed, self.crc = self._received + self.landed, 0, crc
        if self._loaded is not None:
            scatter(start, data := self._loaded[self._received :][: end - start], targets)
            self.landed, self.has_ended = len(data), self._received + len(data) == len(self._loaded)
            self.crc = hashing.crc(algorithm, data, before=crc) if algorithm else crc
        if (exchange := self._exchange) is None:
            return
        task = current_task()
        port, token = task.loop.port, task.token
        try:
            exchange.receive(start, end, targets, algorithm, crc)
            wanted = min(on_landed(start), end) if on_landed else end
            if self._timer:
                self._timer.resume()
            while True:
                if exchange.poll(port, token, wanted - start):
                    failure, position = exchange.failure, start + exchange.landed
                    if position == end or exchange.has_ended:
                        break
                    if failure:
                        raise to_error(failure)
                    wanted = min(on_landed(position), end) if on_landed else end
                else:
                    self._check_progress(exchange)
                    await pause()
        except BaseException:
            self.close()
            raise
        finally:
            self.landed, self.crc, self.has_ended = exchange.landed, exchange.crc, exchange.has_ended

    async def read_all(self) -> bytes:
        """Read a small body, such as a listing or an error. Closes the reply."""
        if (body := self.take()) is None:
            pieces, size = [], 0
            with self:
                while size <= MAX_REPLY_BYTES and self._exchange and not self.has_ended:
                    await self.receive(0, MIB, [Target(0, MIB, piece := allocate(MIB))])
                    pieces.append(piece[: self.landed])
                    size += self.landed
            body = b"".join(pieces)
        if len(body) > MAX_REPLY_BYTES:
            raise Transient(f"the reply is larger than {MAX_REPLY_BYTES // MIB} MiB", attempts=1)
        return body

    async def load(self) -> None:
        """Take in the body now, which leaves the server free to answer something else."""
        self._loaded = memoryview(await self.read_all())
        self._received = self.landed = 0

    def close(self) -> None:
        if exchange := self._exchange:
            exchange.close()
            self._slots.release(self._ticket)
            self._exchange = None

    def _check_progress(self, exchange: Exchange) -> None:
        self._check()
        received = self._received + exchange.landed
        if self._timer is None:
            self._timer = StallTimer(self._silence, received, self._slowest)
        self._timer.check(received)
        if self._watch:
            self._watch(received)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()  # An interrupt between two statements must not cost a slot for good.


def as_pieces(body: Payload | None) -> Sequence[memoryview]:
    return [body] if isinstance(body, memoryview) else body or ()


def _log_reply(method: str, url: str, headers: Mapping[str, str], status: int, seconds: float) -> None:
    """The values in a query may be secret, so only its names are shown."""
    path, _, query = url.partition("?")
    names = "&".join(field.partition("=")[0] for field in query.split("&") if "=" in field)
    ranges = (value for name, value in headers.items() if name.lower() in ("range", "x-ms-range"))
    words = method, f"{path}?{names}" if names else path, *ranges
    logger.debug("%s: %d after %.0f ms", printable(" ".join(words)), status, seconds * 1000)
