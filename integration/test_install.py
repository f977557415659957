"""The package as users get it: in a clean environment, outside the checkout."""

import subprocess
import sys
import venv
import zipfile

import pytest

ROUND_TRIP = """
import sys, fsspec
with fsspec.open(sys.argv[1], "w", endpoint_url=sys.argv[2]) as file:
    file.write("installed")
with fsspec.open(sys.argv[1], "r", endpoint_url=sys.argv[2]) as file:
    print(file.read(), sys.modules["warmfs"].__file__.startswith(sys.prefix))
"""


@pytest.mark.full
@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installing(request, minio, tmp_path, source):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    checkout = request.config.rootpath
    # The pip that comes with Python 3.11 refuses a requirement whose URL has no host.
    requirement = f"warmfs[s3] @ git+{checkout.as_uri().replace('file://', 'file://localhost')}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", checkout)
        (wheel,) = tmp_path.glob("warmfs-*-py3-none-any.whl")
        with zipfile.ZipFile(wheel) as archive:
            assert "warmfs/py.typed" in archive.namelist()
            assert all(name.startswith("warmfs") for name in archive.namelist())
        requirement = f"{wheel}[all]"
    venv.create(tmp_path / "clean")
    python = tmp_path / "clean/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile", requirement)
    url = f"warm+s3://{minio.name}/installed-from-{source}"
    assert run(python, "-c", ROUND_TRIP, url, minio.endpoint) == "installed True\n"
