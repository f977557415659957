"""Each way to save and restore a state under a URL: warmfs at its defaults, each peer at its fastest.

Whatever can be made before the clock starts is made in `__init__`.
"""

import io
import os
import warnings
from types import ModuleType

import torch

from tools.bench.clients import BOTOCORE
from tools.bench.data import MIB

REGION = "us-east-1"
CONNECTOR_WRITE_PART, CONNECTOR_READ_PART = 16 * MIB, 5 * MIB

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


class Warmfs:
    def __init__(self, url: str, endpoint: str) -> None:
        from warmfs.checkpoint import CheckpointManager

        self.manager = CheckpointManager(url, endpoint_url=endpoint)

    def save(self, state: dict) -> None:
        self.manager.save(1, state, wait=True)

    def restore(self, into: dict | None) -> dict:
        return self.manager.restore(into=into)


class WarmfsDcp(Warmfs):
    def save(self, state: dict) -> None:
        _dcp().save(state, storage_writer=self.manager.dcp_writer(1))

    def restore(self, into: dict) -> dict:
        _dcp().load(into, storage_reader=self.manager.dcp_reader())
        return into


class TorchS3fs:
    """Through a buffer in memory, since s3fs moves parts in parallel only for whole objects."""

    def __init__(self, url: str, endpoint: str) -> None:
        import s3fs

        self.url = f"{url}/state.pt"
        self.fs = s3fs.S3FileSystem(endpoint_url=endpoint, config_kwargs=BOTOCORE)

    def save(self, state: dict) -> None:
        buffer = io.BytesIO()
        torch.save(state, buffer)
        self.fs.pipe_file(self.url, buffer.getvalue(), chunksize=8 * MIB, max_concurrency=32)

    def restore(self, into: dict | None) -> dict:
        return torch.load(io.BytesIO(self.fs.cat_file(self.url, chunksize=8 * MIB, max_concurrency=64)))


class TorchConnector:
    def __init__(self, url: str, endpoint: str) -> None:
        from s3torchconnector import S3Checkpoint

        self.url = f"{url}/state.pt"
        self.writing = S3Checkpoint(REGION, endpoint, _connector_config(CONNECTOR_WRITE_PART))
        self.reading = S3Checkpoint(REGION, endpoint, _connector_config(CONNECTOR_READ_PART))
        # The first request makes the native client.
        with self.writing.writer(f"{url}/first") as file:
            file.write(b"first")
        self.reading.reader(f"{url}/first").read()

    def save(self, state: dict) -> None:
        with self.writing.writer(self.url) as file:
            torch.save(state, file)

    def restore(self, into: dict | None) -> dict:
        with self.reading.reader(self.url) as file:
            return torch.load(file)


class DcpPeer:
    writer: object
    reader: object

    def save(self, state: dict) -> None:
        _dcp().save(state, storage_writer=self.writer)

    def restore(self, into: dict) -> dict:
        _dcp().load(into, storage_reader=self.reader)
        return into


class DcpS3fs(DcpPeer):
    def __init__(self, url: str, endpoint: str) -> None:
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

        options = {
            "endpoint_url": endpoint,
            "config_kwargs": BOTOCORE,
            "default_block_size": 16 * MIB,
            "default_cache_type": "all",  # DCP seeks about in each file, which defeats reading ahead.
        }
        self.writer = FsspecWriter(url, thread_count=16, sync_files=False, **options)
        self.reader = FsspecReader(url, **options)


class DcpConnector(DcpPeer):
    """One thread writes as fast as several, and its one file is the fastest to read."""

    def __init__(self, url: str, endpoint: str) -> None:
        from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

        os.environ["AWS_ENDPOINT_URL"] = endpoint  # These two have no argument for it.
        self.writer = S3StorageWriter(REGION, url, _connector_config(CONNECTOR_WRITE_PART), thread_count=1)
        self.reader = S3StorageReader(REGION, url, _connector_config(CONNECTOR_READ_PART))
        for side in (self.writer, self.reader):
            side.fs.exists(f"{url}/first")  # The first request makes the native client.


def _connector_config(part_size: int) -> object:
    from s3torchconnector import S3ClientConfig

    return S3ClientConfig(part_size=part_size, force_path_style=True)


def _dcp() -> ModuleType:
    import torch.distributed.checkpoint

    return torch.distributed.checkpoint


CLIENTS = {
    client.__name__: client
    for client in (Warmfs, WarmfsDcp, TorchS3fs, TorchConnector, DcpS3fs, DcpConnector)
}
