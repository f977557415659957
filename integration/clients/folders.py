"""A new folder on MinIO, and a record of what a library asks of it."""

import contextlib
import dataclasses
import uuid
from collections import Counter

import warmfs


@dataclasses.dataclass
class Traffic:
    requests: Counter = dataclasses.field(default_factory=Counter)  # By method, with LIST apart from GET.
    bytes_fetched: int = 0


class Folder:
    """`put`, `get` and `names` go through Amazon's client, so they count for nothing."""

    def __init__(self, bucket, proxy, scheme):
        self.bucket, self.proxy = bucket, proxy
        self._prefix = f"{uuid.uuid4().hex}/"
        self.path = f"{bucket.name}/{self._prefix[:-1]}"
        self.url = f"{scheme}://{self.path}"
        self.fs = warmfs.filesystem("s3")

    def put(self, name, data):
        self.bucket.put(self._prefix + name, data)

    def get(self, name):
        return self.bucket.get(self._prefix + name).data

    def names(self):
        return [key.removeprefix(self._prefix) for key in self.bucket.keys(self._prefix) if key[-1] != "/"]

    @contextlib.contextmanager
    def served(self, **options):
        """Fails unless the block makes requests, all through the warmfs filesystem with these options."""
        fs, traffic = warmfs.filesystem("s3", **options), Traffic()
        before, start = fs.stats(), len(self.proxy.requests)
        yield traffic
        seen = self.proxy.requests[start:]
        after = fs.stats()
        assert after.requests > before.requests
        assert [each.target for each in seen if "warmfs" not in each.headers["user-agent"]] == []
        traffic.requests.update("LIST" if "list-type" in each.query else each.method for each in seen)
        traffic.bytes_fetched = after.bytes_fetched - before.bytes_fetched
