"""Makes the data that rows need, and starts the servers that they run against."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import certifi

from tools import servers
from tools.bench import data, stocking
from tools.bench.origin import running
from tools.bench.rows import Row
from tools.bench.sites import Site

_CERTIFICATE_VARIABLES = ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")


class Stages(NamedTuple):
    folder: Path
    url: str | None  # The user's own bucket.

    def with_sites(self, rows: list[Row]) -> Iterator[tuple[Row, Site]]:
        for server, group in itertools.groupby(rows, lambda row: row.server):
            neighbours = list(group)
            with self.serving(server, *(row.work.data for row in neighbours)) as site:
                yield from ((row, site) for row in neighbours)

    @contextlib.contextmanager
    def serving(self, server: str, *sets: str) -> Iterator[Site]:
        """`server` is "gcs", "tls", "minio", "bucket", or the name of a link to put the origin behind."""
        data.make(self.folder, sets)
        folder = str(self.folder)
        with contextlib.ExitStack() as started:
            start = started.enter_context
            if server == "gcs":
                yield Site("gcs", start(running("tools.bench.gcs_origin", folder)))
            elif server == "tls":
                certificate = start(_trusted_certificate())
                yield Site("origin", start(running("tools.bench.origin", folder, "cloud", certificate)))
            elif server == "minio":
                direct = Site("bucket", start(servers.minio()))
                direct.s3fs().mkdir(direct.root)
                stocking.upload(direct, self.folder, sets)
                yield Site("relay", start(running("tools.bench.relay", direct.endpoint)))
            elif server == "bucket":
                site = start(stocking.borrowed(self.url))
                stocking.upload(site, self.folder, sets)
                yield site
            else:
                yield Site("origin", start(running("tools.bench.origin", folder, server)))


@contextlib.contextmanager
def _trusted_certificate() -> Iterator[str]:
    """Its authority joins the usual ones, so that clients pay for loading a bundle of the real size."""
    with tempfile.TemporaryDirectory(prefix="warmfs-bench-tls-") as folder:
        authority, own = servers.make_certificates(Path(folder))
        authority.write_text(f"{authority.read_text()}\n{certifi.contents()}")
        with mock.patch.dict(os.environ, dict.fromkeys(_CERTIFICATE_VARIABLES, str(authority))):
            yield str(own)
