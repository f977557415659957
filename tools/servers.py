"""Servers on loopback. Each is a context that yields its endpoint and ends the process that it started."""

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

from tools.isolation import ACCOUNT, ACCOUNT_KEY, KEY, SECRET

INSTALLED = Path(__file__).resolve().parent.parent / ".venv"
_START_SECONDS = 60

# For each request, moto would list its own folder to find the service, and log a line that nobody reads.
_MOTO = """
import functools, logging
from moto import server
dispatcher = server.DomainDispatcherApplication
dispatcher.get_backend_for_host = functools.cache(dispatcher.get_backend_for_host)
logging.disable(logging.INFO)
server.main()
"""


@contextlib.contextmanager
def moto() -> Iterator[str]:
    port = free_port()
    with _serving([sys.executable, "-c", _MOTO, "-H", "127.0.0.1", "-p", str(port)], port, "/") as url:
        yield url


@contextlib.contextmanager
def minio() -> Iterator[str]:
    program = find("minio")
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


@contextlib.contextmanager
def gcs_emulator() -> Iterator[str]:
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "-H", "127.0.0.1", "--port", str(port)]
    with _serving([*command, "--in-memory", "-q"], port) as url:
        yield url


@contextlib.contextmanager
def azurite(certificate: Path | None = None) -> Iterator[str]:
    """With a file that holds a certificate and its key, it speaks TLS and takes bearer tokens too."""
    port = free_port()
    command = [find("azurite-blob", INSTALLED / "azurite/node_modules/.bin"), "--blobHost", "127.0.0.1"]
    command += ["--blobPort", str(port), "--inMemoryPersistence", "--disableTelemetry", "--silent"]
    command += ["--skipApiVersionCheck"]
    command += (
        ["--oauth", "basic", "--cert", str(certificate), "--key", str(certificate)] if certificate else []
    )
    with _serving(command, port, settings={"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}) as url:
        yield url.replace("http", "https") if certificate else url


@contextlib.contextmanager
def nginx(root: Path, certificate: Path, locations: str = "") -> Iterator[tuple[str, str]]:
    """Yields an HTTP and an HTTPS endpoint that serve the files under `root`."""
    program = find("nginx", INSTALLED / "nginx/usr/sbin", Path("/usr/sbin"))
    plain, secure = free_port(), free_port()
    with tempfile.TemporaryDirectory(prefix="warmfs-nginx-") as folder:
        scratch = "".join(
            f"{use}_temp_path {folder};" for use in ("client_body", "fastcgi", "proxy", "scgi", "uwsgi")
        )
        Path(folder, "nginx.conf").write_text(f"""
            daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}
            http {{
                access_log off; {scratch}
                server {{
                    listen 127.0.0.1:{plain}; listen 127.0.0.1:{secure} ssl; root {root};
                    ssl_certificate {certificate}; ssl_certificate_key {certificate};
                    {locations}
                }}
            }}""")
        with _serving([program, "-e", "stderr", "-p", folder, "-c", "nginx.conf"], plain) as url:
            yield url, f"https://127.0.0.1:{secure}"


def make_certificates(folder: Path) -> tuple[Path, Path]:
    """A new authority's file, and one with a certificate for loopback and its key."""
    import trustme

    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "authority.pem")
    own = authority.issue_cert("127.0.0.1", "localhost")
    own.private_key_and_cert_chain_pem.write_to_path(folder / "own.pem")
    return folder / "authority.pem", folder / "own.pem"


def find(program: str, *folders: Path) -> str:
    folders += (INSTALLED / program / "bin",)
    if found := shutil.which(program, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]])):
        return found
    raise FileNotFoundError(f"{program} is not installed; `make integration` or `make bench` installs it")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def _serving(
    command: Sequence[str], port: int, health_path: str | None = None, settings: Mapping[str, str] = {}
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


def _is_healthy(port: int, path: str | None) -> bool:
    """Without a `path`, it is enough that the port is open."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        try:
            if path is None:
                connection.connect()
                return True
            connection.request("GET", path)
            return connection.getresponse().status == 200
        except OSError:
            return False
