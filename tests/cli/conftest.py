import json
from typing import NamedTuple

import pytest

from warmfs.cli.main import run


class Result(NamedTuple):
    status: int
    data: bytes
    errors: list[str]

    @property
    def lines(self):
        return self.data.decode().splitlines()

    @property
    def json(self):
        return json.loads(self.data, parse_constant=pytest.fail)


class Command:
    """`warmfs`, in this process."""

    def __init__(self, capture):
        self._capture = capture

    def run(self, *arguments):
        self._capture.readouterr()
        status = run(list(map(str, arguments)))
        data, errors = self._capture.readouterr()
        return Result(status, data, errors.decode().splitlines())

    def __call__(self, *arguments):
        result = self.run(*arguments)
        assert (result.status, result.errors) == (0, [])
        return result

    def fails(self, status, *arguments):
        """Returns the one line that says why."""
        result = self.run(*arguments)
        assert (result.status, len(result.errors)) == (status, 1), result
        assert result.errors[0].startswith("warmfs: ")
        return result.errors[0]


@pytest.fixture
def cli(capsysbinary, tmp_path, monkeypatch):
    """It works in a directory of its own, and has a home of its own."""
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.chdir(tmp_path / "work")
    return Command(capsysbinary)


@pytest.fixture
def url(root):
    return f"memory:/{root}"
