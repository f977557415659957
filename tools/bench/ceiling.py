"""What each origin can do for a client that does nothing: bare sockets, and bytes that are dropped."""

import queue
import socket
import ssl
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from urllib.parse import urlsplit

from tools.bench.data import MIB, PIECE_BYTES, PIECES, SIZES
from tools.bench.pacing import CLOUD
from tools.bench.sites import Site
from tools.bench.stages import Stages
from tools.bench.tables import row, table

_PART = 8 * MIB
_STARTS = range(0, SIZES["object"], _PART)


class Load(NamedTuple):
    label: str
    heads: list[str]
    connections: int
    down: int = 0  # The bytes of each reply.
    up: int = 0  # The bytes of each request.

    @property
    def link_seconds(self) -> float:
        each = CLOUD.first_byte_seconds + (self.down + self.up) / CLOUD.each_bytes_per_second
        return -(-len(self.heads) // self.connections) * each


def _ranges(target: str) -> Load:
    heads = [f"GET {target} HTTP/1.1\r\nRange: bytes={start}-{start + _PART - 1}" for start in _STARTS]
    return Load("512 MiB down", heads, 64, down=_PART)


def _parts(request: str) -> Load:
    heads = [f"{request}{start // _PART + 1} HTTP/1.1\r\nContent-Length: {_PART}" for start in _STARTS]
    return Load("512 MiB up", heads, 64, up=_PART)


_S3_BULK = [_ranges("/bench/object"), _parts("PUT /bench/written?uploadId=1&partNumber=")]
_SMALL = Load("1,000 objects of 64 KiB", [f"GET /bench/{name} HTTP/1.1" for name in PIECES], 128, PIECE_BYTES)
_LOADS = {
    "cloud": [*_S3_BULK, _SMALL],
    "tls": _S3_BULK,
    "gcs": [
        _ranges("/download/storage/v1/b/bench/o/object?alt=media"),
        _parts("POST /upload/storage/v1/b/bench/o?uploadType=media&name=part"),
    ],
}


def show(stages: Stages, repeats: int) -> None:
    table("Origin", "Work", "Connections", "Seconds", "MB/s", "Seconds of the link alone", "Origin CPU s")
    for server, loads in _LOADS.items():
        with stages.serving(server, "object", "pieces") as site:
            for load in loads:
                runs = [_run(site, load) for _ in range(repeats)]
                seconds, cpu = map(statistics.median, zip(*runs, strict=True))
                speed = len(load.heads) * (load.down + load.up) / seconds / 1e6
                times = f"{seconds:.3f}", f"{speed:.0f}", f"{load.link_seconds:.3f}", f"{cpu:.2f}"
                row(server, load.label, str(load.connections), *times)


def _run(site: Site, load: Load) -> tuple[float, float]:
    heads: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    for head in [*load.heads, *[None] * load.connections]:
        heads.put(head)
    url = urlsplit(site.endpoint)
    tls = ssl.create_default_context() if url.scheme == "https" else None
    body, scratch = b"\1" * load.up, memoryview(bytearray(CLOUD.chunk))

    def work(_: int) -> None:
        connection = socket.create_connection((url.hostname, url.port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            connection = tls.wrap_socket(connection, server_hostname=url.hostname)
        with connection, connection.makefile("rb") as replies:
            for head in iter(heads.get, None):
                connection.sendall(f"{head}\r\n\r\n".encode())
                connection.sendall(body)
                status, *lines = iter(lambda: replies.readline().strip(), b"")
                left = int(dict(line.split(b": ", 1) for line in lines)[b"Content-Length"])
                if not status.startswith(b"HTTP/1.1 2") or (load.down and left != load.down):
                    raise RuntimeError(f"{head!r} was answered with {status!r} and {left} bytes")
                while left and (count := replies.readinto(scratch[:left])):
                    left -= count
                if left:
                    raise ConnectionError(f"The reply to {head!r} was cut short")

    site.report()
    started = time.perf_counter()
    with ThreadPoolExecutor(load.connections) as threads:
        list(threads.map(work, range(load.connections)))
    return time.perf_counter() - started, site.report()["cpu"]
