import gzip
import subprocess
import sys

import pytest

from tests.client.write.programs import PRELUDE
from tests.helpers import WAIT


@pytest.fixture
def fs(make_fs, root):
    (fs := make_fs()).pipe_file(f"{root}/a", b"old")
    return fs


@pytest.fixture
def begin(fs, root):
    def begin():
        (file := fs.open(f"{root}/a", "wb")).write(b"ha")
        return file

    return begin


@pytest.fixture
def stored(fs, root):
    return lambda: fs.cat_file(f"{root}/a")


@pytest.fixture
def run_program(tmp_path):
    """Gives the names of the files that it has written, and how many discards it has logged."""

    def run(script, prelude=PRELUDE, start=("main.py",)):
        (tmp_path / "main.py").write_text(prelude + script)
        (folder := tmp_path / "files").mkdir()
        command = [sys.executable, *start, folder]
        errors = subprocess.run(command, capture_output=True, text=True, timeout=WAIT, cwd=tmp_path).stderr
        for path in folder.iterdir():
            assert (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()) == b"ha"
        assert "Exception ignored" not in errors
        return sorted(path.name for path in folder.iterdir()), errors.count("Nothing was written")

    return run
