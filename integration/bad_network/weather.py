"""Which requests fail, and how."""

import collections
import dataclasses
import random
import threading
import uuid

from tools import fault_proxy as faults
from tools.fault_proxy import NOTHING, Response

SHARE = 0.2


def is_write(request):
    return request.method not in ("GET", "HEAD")


def is_listing(request):
    return request.method == "GET" and "prefix" in request.query and "uploads" not in request.query


def is_read(request):
    return request.method == "GET" and ("range" in request.headers or "x-ms-range" in request.headers)


def carries_data(request):
    is_data = request.method == "PUT" or request.query.get("uploadType") == "multipart"
    return is_data and len(request.body) > 2000 and request.query.get("comp") != "blocklist"


def may_fail_late(request):
    """Joining parts and copying take long, so the status may be sent before the outcome is known."""
    is_copy = "x-amz-copy-source" in request.headers or "/rewriteTo/" in request.target
    is_join = request.path.endswith("/compose") or request.query.get("comp") == "blocklist"
    return is_copy or is_join or (request.method == "POST" and "uploadId" in request.query)


def starts_an_upload(request):
    """If its reply is lost, an empty upload is left that nobody can tell from another writer's."""
    is_session = request.query.get("uploadType") == "resumable"
    return request.method == "POST" and ("uploads" in request.query or is_session)


def has_reply_to_lose(request):
    return not starts_an_upload(request)


def halfway(ending):
    def fault(request, forward):
        reply = forward(request)
        return dataclasses.replace(reply, cut_after=len(reply.body) // 2, ending=ending)

    return fault


def with_retry_after(fault):
    return lambda *given: dataclasses.replace(fault(*given), headers={"retry-after": "2"})


class Weather:
    """A fault for every request of a proxy. It deals out the kinds evenly, so that a short run meets all."""

    def __init__(self, bucket, seed):
        self._bucket = bucket
        self._random = random.Random(seed)
        self._lock = threading.Lock()  # Guards the generator and the counts.
        self._postponed = {}  # Listings that were answered with an empty page, by its token.
        self.requests = 0
        self._kinds = {
            "empty page": (is_listing, self._empty_page),
            "error inside a 200": (may_fail_late, bucket.error(500, 200)),
            "flipped upload byte": (carries_data, faults.flip_a_byte),
            "lost reply to a write": (lambda r: is_write(r) and has_reply_to_lose(r), faults.lose_reply),
            "cut body": (is_read, halfway("close")),
            "trickling body": (is_read, halfway("trickle")),
            "stalled body": (is_read, halfway("stall")),
            "reset in the body": (has_reply_to_lose, halfway("reset")),
            "cut headers": (has_reply_to_lose, faults.cut_after(-20)),
            "stalled reply": (has_reply_to_lose, faults.cut_after(NOTHING, "stall")),
            "stalled request": (bool, faults.unanswered("stall")),
            "reset": (bool, faults.unanswered("reset")),
            "expired token": (lambda request: "authorization" in request.headers, bucket.expired_token),
        }
        for status in (429, 500, 503):
            self._kinds[str(status)] = bool, bucket.error(status)
            self._kinds[f"{status} with Retry-After"] = bool, with_retry_after(bucket.error(status))
        self.counts = collections.Counter(dict.fromkeys(self._kinds, 0))

    def __call__(self, request, forward):
        request = self._postponed.get(request.query.get(self._bucket.page_token), request)
        with self._lock:
            self.requests += 1
            possible = [kind for kind, (applies, _) in self._kinds.items() if applies(request)]
            kind = self._random.random() < SHARE and min(possible, key=self.counts.get)
            self.counts.update([kind] if kind else [])
        return self._kinds[kind][1](request, forward) if kind else forward(request)

    def _empty_page(self, request, forward):
        self._postponed[token := uuid.uuid4().hex] = request
        return Response(200, self._bucket.empty_page(token))
