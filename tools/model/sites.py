"""The stores that the model runs on, as it sees them from behind the clients' backs."""

import collections
import contextlib
import dataclasses
import random
import threading
from collections.abc import Iterator
from unittest import mock

import warmfs
from tools import fault_proxy as faults
from tools.model.bucket import Bucket
from tools.model.server import Server
from warmfs.stores import memory
from warmfs.stores.s3 import store as s3

FAULTED = "operations that met a fault"
SPOILED_SHARE = 0.3
_REFUSALS = [faults.error(503, "SlowDown"), faults.error(500, "InternalError")]
_TIMEOUTS = {"connect_timeout": 3600, "read_timeout": 3600}  # A run may be paused.


class Memory:
    root = ""
    has_faults = is_shared_with_children = flips_bits = owes_a_flip = False

    def __init__(self) -> None:
        self.counts: collections.Counter = collections.Counter()
        self.flips: dict[str, dict[int, int]] = collections.defaultdict(dict)

    def connect(self, **options):
        return warmfs.filesystem("memory", skip_instance_cache=True, **options)

    def operation(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def contents(self, prefix: str) -> dict[str, bytes]:
        return _files(memory._objects.copy(), prefix)

    def pending_uploads(self) -> int:
        return 0

    def clear(self, prefix: str) -> None:
        for name in [name for name in memory._objects if name.startswith(prefix)]:
            del memory._objects[name]


class SpoiledS3:
    """It is reached over HTTP. The first request of an operation goes wrong, and three in ten of the rest."""

    root = "bucket"
    has_faults = is_shared_with_children = flips_bits = True

    def __init__(self, seed: int) -> None:
        self.counts: collections.Counter = collections.Counter()
        # By name and offset: the number of the last request whose reply had a bit flipped there.
        self.flips: dict[str, dict[int, int]] = collections.defaultdict(dict)
        self.server = Server(self._answer)
        self._bucket = Bucket()
        self._lock = threading.Lock()  # Guards all of this, and the bucket.
        self._dice = random.Random(seed)
        self._owes_a_fault = self.owes_a_flip = False
        self._unheard: set[str] = set()  # Uploads whose start was never answered, and so cannot be aborted.

    def connect(self, **options):
        options["config_kwargs"] = _TIMEOUTS
        fs = warmfs.filesystem("s3", endpoint_url=self.server.url, skip_instance_cache=True, **options)
        fs.exists(f"{self.root}/calm")  # A server that has never answered gets few tries.
        return fs

    @contextlib.contextmanager
    def operation(self) -> Iterator[None]:
        """Its first request is spoiled, since it may send no other."""
        self._owes_a_fault = True
        yield
        with self._lock:
            self.counts[FAULTED] += not self._owes_a_fault
            self._owes_a_fault = False

    def contents(self, prefix: str) -> dict[str, bytes]:
        with self._lock:
            return _files(self._bucket.objects, prefix)

    def pending_uploads(self) -> int:
        with self._lock:
            return len(self._bucket.uploads.keys() - self._unheard)

    def clear(self, prefix: str) -> None:
        with self._lock:
            self._bucket, self._unheard = Bucket(), set()
            self.flips.clear()

    def _answer(self, request: faults.Request) -> faults.Response | None:
        with self._lock:
            self.counts["requests"] += 1
            if self.owes_a_flip and self.flips_bits and "range" in request.headers:
                self.owes_a_flip = False
                return self._flip(request, self._bucket)
            if "calm" in request.target or not (self._owes_a_fault or self._dice.random() < SPOILED_SHARE):
                return self._bucket(request)
            self._owes_a_fault = False
            self.counts["spoiled requests"] += 1
            uploads = set(self._bucket.uploads)
            response = self._dice.choice(self._faults_for(request))(request, self._bucket)
            self._unheard |= self._bucket.uploads.keys() - uploads
            return response

    def _faults_for(self, request: faults.Request) -> list[faults.Fault]:
        usual = [*_REFUSALS, faults.hang_up, faults.lose_reply, self._cut]
        if "x-amz-checksum-crc32c" in request.headers and request.body:
            return [*usual, faults.flip_a_byte]
        return usual + [self._flip] * 5 if self.flips_bits and "range" in request.headers else usual

    def _cut(self, request: faults.Request, forward: faults.Forward) -> faults.Response:
        response = forward(request)
        has_body = response.body and request.method != "HEAD"
        cut = self._dice.randrange(len(response.body)) if has_body else -1
        return dataclasses.replace(response, cut_after=cut, ending=self._dice.choice(["close", "reset"]))

    def _flip(self, request: faults.Request, forward: faults.Forward) -> faults.Response:
        if (response := forward(request)).status != 206:
            return self._cut(request, lambda _: response)
        body, start = bytearray(response.body), int(response.headers["content-range"][6:].partition("-")[0])
        body[at := self._dice.randrange(len(body))] ^= 1
        self.flips[request.path[1:]][start + at] = self.counts["requests"]
        self.counts["damaged bodies"] += 1
        return dataclasses.replace(response, body=bytes(body))


def _files(objects: dict, prefix: str) -> dict[str, bytes]:
    return {name: each.data for name, each in objects.items() if name.startswith(prefix) and name[-1] != "/"}


@contextlib.contextmanager
def in_memory(seed: int) -> Iterator[Memory]:
    yield Memory()


@contextlib.contextmanager
def on_s3(seed: int) -> Iterator[SpoiledS3]:
    """Its parts may be as small as the model's."""
    site, limits = SpoiledS3(seed), s3.Limits
    with (
        site.server,
        mock.patch.object(s3, "Limits", lambda **some: limits(**some | {"min_part_size": 1})),
        mock.patch("botocore.handlers.BUILTIN_HANDLERS", []),  # Slow to set up, and only for its own clients.
    ):
        yield site


Site = Memory | SpoiledS3
SITES = {"memory": in_memory, "s3": on_s3}
