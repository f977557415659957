"""Libraries find MinIO as they would find S3, through the environment. A proxy in between counts."""

import importlib.util
import os
from unittest import mock

import pytest
from fsspec.registry import _registry

import warmfs
from integration.clients import pages
from integration.clients.folders import Folder
from tools.fault_proxy import FaultProxy


@pytest.fixture
def surroundings(monkeypatch, tmp_path, loopback_only):
    """Undoes `register()`, and catches a library that takes a URL for a local path."""
    assert importlib.util.find_spec("s3fs") is None
    (working := tmp_path / "working").mkdir()
    monkeypatch.chdir(working)
    with mock.patch.dict(_registry):
        yield
    assert [name for name in os.listdir(working) if name.endswith(":")] == []


@pytest.fixture
def proxy(minio, monkeypatch):
    with FaultProxy(minio.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def warm_folder(surroundings, minio, proxy):
    return Folder(minio, proxy, "warms3")


@pytest.fixture(params=["warms3", "s3"], ids=["warms3", "registered"])
def folder(request, surroundings, minio, proxy):
    if request.param == "s3":
        warmfs.register()
    return Folder(minio, proxy, request.param)


@pytest.fixture
def recipe(warm_folder):
    """Runs a section of the manual with `warm_folder` for its bucket, and returns its variables."""

    def run(heading, options=None, **names):
        with warm_folder.served(**options or {}):
            return pages.run(heading, {"my-bucket": warm_folder.path}, **names)

    return run


@pytest.fixture
def frame():
    import numpy
    import pandas

    # Eighths survive a trip through text, and add up exactly in any order.
    prices = numpy.random.default_rng(0).integers(0, 800, 300) / 8
    return pandas.DataFrame({"id": range(300), "price": prices, "year": [2023, 2024, 2025] * 100})


@pytest.fixture
def wide():
    """Sixteen columns of a megabyte each."""
    import numpy
    import pandas

    return pandas.DataFrame(numpy.random.default_rng(0).random((125_000, 16)), columns=[*"abcdefghijklmnop"])
