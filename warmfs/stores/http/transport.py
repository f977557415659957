"""One HTTP exchange: pooled connections, time-outs, and bodies that are never copied or decoded."""

import functools
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Self

from warmfs import forks
from warmfs.cancellation import raise_if_abandoned, raise_if_cancelled
from warmfs.options import KIB, MIB, Options
from warmfs.stats import Stats
from warmfs.stores.http.connections import Connection, Incoming
from warmfs.stores.http.failures import NETWORK_ERRORS, body_cut_short, to_transient
from warmfs.stores.http.hedging import BodyWatch, Hedging, Stalled
from warmfs.stores.http.messages import Response, request_head
from warmfs.stores.http.network import Network
from warmfs.stores.http.pace import Pace
from warmfs.stores.http.retries import Record, Retries, Transient
from warmfs.stores.http.routes import Adapter, Route
from warmfs.stores.http.slots import Slots

SILENCE_SECONDS = 30.0
SLOW_OPERATION_SECONDS = 600.0  # Copying and completing may stay silent for minutes.
MAX_REPLY_BYTES = 32 * MIB
_SEND_BYTES = 512 * KIB
_THROTTLING = (429, 503)
_SMALL_BODY_BYTES = 16 * KIB  # Fits the socket buffer, so sending it never waits.
_MOST_ROUTES = 64
_URL = re.compile(r"(\w+://([^/?]*))/?(.*)", re.DOTALL)
_RANGES = ("Range", "range", "x-ms-range")

Payload = memoryview | Sequence[memoryview]

# Of this thread's latest request. It may be signed, and a server's complaint may repeat it.
sent_target: ContextVar[str] = ContextVar("warmfs_sent_target", default="")


class Reply:
    """Holds a connection and a request slot until it is closed."""

    def __init__(
        self,
        response: Response,
        connection: Connection,
        route: Route,
        release: Callable[[], None],
        hedging: Hedging | None,
    ) -> None:
        self._release = release
        self._connection: Connection | None = connection
        self._body = response
        self._route = route
        self._hedging = hedging
        self.status = response.status
        self.headers = response.fields
        self.pace = response.incoming.pace
        self._loaded: io.BytesIO | None = None

    @property
    def is_cut_short(self) -> bool:
        """Once the body has ended: whether its stated length was not reached."""
        return bool(self._body.length)

    @property
    def is_used_up(self) -> bool:
        """Whether all of a body of stated length has been read."""
        return self._body.length == 0 and self._loaded is None

    def give_up_slot(self) -> None:
        """For a reply that stays open while its holder does other things, which may need a slot."""
        self._release()

    def watch_for_stalls(self) -> None:
        """For a body that can be resumed anywhere. `read_some` may then raise `Stalled`."""
        if self._hedging:
            self.pace.on_silence = BodyWatch(self._hedging)

    def load(self) -> None:
        """Take in the body now, which leaves the server free to answer something else."""
        self._loaded = io.BytesIO(self.read_all())

    def read_some(self, target: memoryview) -> int:
        """Receive straight into `target`. 0 means that the body has ended, whole or not."""
        if self._loaded:
            return self._loaded.readinto(target)
        if self._connection is None:  # It may be carrying another reply by now.
            return 0
        try:
            count = self._body.readinto(target)
        except NETWORK_ERRORS as error:
            raise self._broken(error) from None
        if not count and (failure := self._body.incoming.failure):
            raise self._broken(failure)
        return count

    def read_all(self) -> bytes:
        """A small body, such as a listing or an error. Closes the reply."""
        with self:
            try:
                body = self._body.read(MAX_REPLY_BYTES + 1)
            except NETWORK_ERRORS as error:
                raise self._broken(error) from None
            if failure := self._body.incoming.failure:
                raise self._broken(failure)
            if len(body) > MAX_REPLY_BYTES:
                raise Transient(f"the reply is larger than {MAX_REPLY_BYTES // MIB} MiB", attempts=1)
            if self.is_cut_short:
                raise body_cut_short()
            return body

    def close(self) -> None:
        try:
            connection, self._connection, body = self._connection, None, self._body
            if connection is None:
                return
            # Unread bytes would be taken for the next reply.
            if body.is_read and not (body.will_close or connection.is_out_of_step):
                self._route.put_back(connection)
            else:
                connection.close()
        finally:
            self._release()

    def _broken(self, error: BaseException) -> Exception:
        self._body.will_close = True
        error = self._body.incoming.failure or error
        return Stalled() if isinstance(error, Stalled) else to_transient(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_loaded"):
            self.close()  # An interrupt between two statements must not cost a slot for good.


class Transport:
    def __init__(self, network: Network, options: Options, stats: Stats) -> None:
        self._network = network
        self._verify = network.trusted()
        self._options = options
        self._stats = stats
        self._answering: set[str] = set()  # The hosts that have ever replied.
        self._record = Record()
        self.after_fork()
        forks.reset_in_children(self)

    def after_fork(self) -> None:
        options = self._options
        route = functools.partial(Route, Adapter(self._verify), self._network, options.max_concurrency)
        self._route = functools.lru_cache(_MOST_ROUTES)(route)
        self._slots = Slots(options.max_concurrency)
        self._hedging = Hedging(options.clock, self._stats, self._slots.is_lowered)

    def retries(self, action: str, url: str) -> Retries:
        return Retries(self._options.clock, self._stats, self._record, action, url)

    def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Payload | None = None,
        *,
        silence: float | None = None,
    ) -> Reply:
        """One attempt. `url` is sent exactly as given. Raises `Transient` if no reply comes."""
        origin, host, target = _URL.findall(url)[0]
        sent_target.set(target)
        views = as_pieces(body)
        if body is not None or method in ("PUT", "POST", "PATCH"):
            headers = {**headers, "Content-Length": str(sum(map(len, views)))}
        usual = self._network.silence_seconds or SILENCE_SECONDS
        silence = self._network.silence_seconds or silence or usual
        is_look = method in ("GET", "HEAD")
        is_read = method == "HEAD" or (is_look and not headers.keys().isdisjoint(_RANGES))
        hedging = self._hedging if is_read and self._options.hedge_reads else None
        slots, ticket = self._slots, Slots.ticket()

        taken: list[Connection] = []

        def send(is_needless: Callable[[], bool] = lambda: False) -> Connection:
            self._stats.requests += 1
            taken.append(connection := route.take(is_needless))
            connection.send(_pieces(head, views), Pace(usual, raise_if_cancelled))
            return connection

        try:
            route = self._route(origin)
            head = request_head(method, f"{route.prefix}/{target}", headers, route.headers)
            slots.acquire(ticket)
            raise_if_cancelled()
            started = self._hedging.now()
            connection = hedging.race(send, silence) if hedging else send()
            for each in taken:
                if each is not connection:  # It has lost the race.
                    each.close()
            pace = Pace(silence, raise_if_cancelled if is_look else raise_if_abandoned)
            response = Response(Incoming(connection, pace), method)
            if is_look:
                self._stats.latencies.add(self._hedging.now() - started)
            self._answering.add(host)
            slots.note_answer(ticket, is_throttled=response.status in _THROTTLING)
            taken.clear()  # The reply alone decides what becomes of its connection.
            return Reply(response, connection, route, lambda: slots.release(ticket), hedging)
        except BaseException as error:
            slots.release(ticket)
            for each in taken:  # The traceback holds them, for as long as anyone keeps the error.
                each.close()
            if isinstance(error, NETWORK_ERRORS):
                if any(each.has_rested for each in taken):
                    route.drop_idle()
                raise to_transient(error, host, host in self._answering) from None
            raise


def as_pieces(body: Payload | None) -> Sequence[memoryview]:
    return [body] if isinstance(body, memoryview) else body or []


def _pieces(head: bytes, views: Sequence[memoryview]) -> Iterator[memoryview]:
    if (left := sum(map(len, views))) <= _SMALL_BODY_BYTES:
        yield memoryview(b"".join([head, *views]))
        return
    yield memoryview(head)
    for view in views:
        for start in range(0, len(view), _SEND_BYTES):
            # A server may act, late, on a body that is all but whole.
            if left > _SMALL_BODY_BYTES:
                raise_if_cancelled()
            yield (piece := view[start : start + _SEND_BYTES])
            left -= len(piece)
