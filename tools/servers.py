"""S3 servers on loopback. Each is a context that yields its endpoint and ends the process that it started."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tools.isolation import KEY, SECRET

MINIO_PREFIX = Path(__file__).resolve().parent.parent / ".venv" / "minio"
_START_SECONDS = 60


@contextlib.contextmanager
def moto() -> Iterator[str]:
    port = free_port()
    with _serving(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port, "/"
    ) as url:
        yield url


@contextlib.contextmanager
def minio() -> Iterator[str]:
    program = shutil.which("minio", path=os.pathsep.join([str(MINIO_PREFIX / "bin"), os.environ["PATH"]]))
    if program is None:
        raise FileNotFoundError("MinIO is not installed; `make integration` installs it")
    settings = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="warmfs-minio-") as folder:
        command = [program, "server", "--address", f"127.0.0.1:{port}", "--certs-dir", f"{folder}/certs"]
        with _serving(
            [*command, "--quiet", f"{folder}/data"], port, "/minio/health/cluster", settings
        ) as url:
            yield url


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def _serving(
    command: Sequence[str], port: int, health_path: str, settings: Mapping[str, str] = {}
) -> Iterator[str]:
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, env={**os.environ, **settings}, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_healthy(port, health_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read().decode()}")
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()


def _is_healthy(port: int, path: str) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except OSError:
            return False
