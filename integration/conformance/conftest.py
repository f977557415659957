"""Every test here runs on every store, in a new directory that it removes."""

import dataclasses
import os
import uuid
from collections.abc import Callable

import pytest

import warmfs
from tests.helpers import MIB
from warmfs.clock import SystemClock

PART = 5 * MIB


@dataclasses.dataclass
class Site:
    """A store, and a directory in it."""

    protocol: str
    root: str
    options: dict = dataclasses.field(default_factory=dict)
    pending_uploads: Callable[[], list] = list  # Empty where there is no independent way to look.
    checks_conditions_loosely: bool = False

    def client(self, **options):
        """A filesystem that shares nothing with another: a clock of its own gives it a cache of its own."""
        options = {"clock": SystemClock()} | options
        return warmfs.filesystem(self.protocol, skip_instance_cache=True, **self.settings(**options))

    def settings(self, **options):
        return {"part_size": PART} | self.options | options

    def url(self, name):
        return f"warm+{self.protocol}://{self.root}/{name}"


def pytest_generate_tests(metafunc):
    if "site" in metafunc.fixturenames:
        stores = ["memory", "file", "moto", pytest.param("minio", marks=pytest.mark.full)]
        metafunc.parametrize(
            "site", ["cloud"] if metafunc.config.getoption("--cloud-path") else stores, indirect=True
        )


@pytest.fixture
def site(request, tmp_path_factory):
    directory = f"warmfs-test-{uuid.uuid4().hex}"
    if request.param == "cloud":
        scheme, host, path = warmfs.paths.parse_url(request.config.getoption("--cloud-path").strip())
        protocol = scheme.lower().removeprefix("warm+") or "file"
        site = Site(protocol, warmfs.paths.join(host + path, directory))
    elif request.param == "memory":
        site = Site("memory", f"/{directory}")
    elif request.param == "file":
        root = tmp_path_factory.getbasetemp() / directory
        site = Site(
            "file", str(root), pending_uploads=lambda: [os.fspath(p) for p in root.rglob(".warmfs-*")]
        )
    else:
        bucket = request.getfixturevalue(request.param)
        options = {"endpoint_url": bucket.endpoint}
        site = Site("s3", f"{bucket.name}/{directory}", options, lambda: bucket.pending_uploads(directory))
        site.checks_conditions_loosely = request.param == "moto"
    owner = site.client()
    site.root = owner._strip_protocol(site.root)
    owner.makedirs(site.root)
    try:
        yield site
        assert site.pending_uploads() == []
    finally:
        if owner.exists(site.root):
            owner.rm(site.root, recursive=True)
    assert not owner.exists(site.root)


@pytest.fixture
def root(site):
    return site.root


@pytest.fixture
def fs(site):
    return site.client()


@pytest.fixture
def rival(site):
    """Another client, whose writes `fs` can learn of only from the store."""
    return site.client(cache_bytes=0)
