"""Starts the S3 origin of go/origin, and has every client trust it."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import certifi

from tools.bench import programs
from tools.bench.pacing import SHAPES

CERTIFICATE_VARIABLES = ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")


@contextlib.contextmanager
def running(folder: Path | str = "", link: str = "cloud", room: int = 0) -> Iterator[str]:
    """Serves the folder's files. Uploads are kept in `room` bytes, or with none checksummed and dropped."""
    programs.build()
    with tempfile.TemporaryDirectory(prefix="warmfs-bench-tls-") as private:
        bundle = Path(private, "authorities.pem")
        shape = json.dumps(SHAPES[link]._asdict())
        flags = f"-folder={folder}", f"-link={shape}", f"-room={room}", f"-authority={bundle}"
        with programs.running(programs.ORIGIN, *flags) as endpoint:
            # With the usual authorities, so that clients pay for loading a bundle of the real size.
            bundle.write_text(f"{bundle.read_text()}\n{certifi.contents()}")
            with mock.patch.dict(os.environ, dict.fromkeys(CERTIFICATE_VARIABLES, str(bundle))):
                yield endpoint
