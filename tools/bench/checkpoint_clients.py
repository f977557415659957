"""Each way to save and restore a state under a URL: warmfs at its defaults, each peer at its fastest.

Whatever can be made before the clock starts is made in `__init__`.
"""

import io
import logging
import os
import warnings
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from tools.bench import states
from tools.bench.clients import BOTOCORE
from tools.bench.data import MIB

REGION = "us-east-1"
CONNECTOR_WRITE_PART, CONNECTOR_READ_PART = 16 * MIB, 5 * MIB

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


class Client:
    """Only `save` and `restore` are timed."""

    states_of_memory = 1.25  # The most new memory that a run touches, the page cache included.

    def adopt(self, state: dict) -> dict:
        """The state as the library's users would have it."""
        return state

    def as_torch(self, found: dict, like: dict) -> dict:
        return found

    def wait(self) -> None:
        pass


class Warmfs(Client):
    def __init__(self, url: str, endpoint: str) -> None:
        from warmfs.checkpoint import CheckpointManager

        self.manager = CheckpointManager(url, **{"endpoint_url": endpoint} if "://" in url else {})

    def save(self, state: dict) -> None:
        self.manager.save(1, state, wait=True)

    def restore(self, into: dict | None) -> dict:
        return self.manager.restore(into=into)


class WarmfsDcp(Warmfs):
    def save(self, state: dict) -> None:
        dcp.save(state, storage_writer=self.manager.dcp_writer(1))

    def restore(self, into: dict) -> dict:
        dcp.load(into, storage_reader=self.manager.dcp_reader())
        return into


class TorchS3fs(Client):
    """Through a buffer in memory, since s3fs moves parts in parallel only for whole objects."""

    states_of_memory = 3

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


class TorchConnector(Client):
    states_of_memory = 2.5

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


class DcpPeer(Client):
    writer: object
    reader: object

    def save(self, state: dict) -> None:
        dcp.save(state, storage_writer=self.writer)

    def restore(self, into: dict) -> dict:
        dcp.load(into, storage_reader=self.reader)
        return into


class DcpS3fs(DcpPeer):
    states_of_memory = 3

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


class Orbax(Client):
    """Without compression, which is far slower. NumPy's arrays spare it the transfer to and from JAX."""

    states_of_memory = 2.25
    uses_ocdbt = True

    def __init__(self, url: str, endpoint: str) -> None:
        import orbax.checkpoint as ocp

        logging.getLogger("absl").setLevel(logging.ERROR)
        self.path = url
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=self.uses_ocdbt, use_compression=False)
        self.checkpointer = ocp.Checkpointer(handler)

    def adopt(self, state: dict) -> dict:
        return {name: tensor.numpy() for name, tensor in states.flat(state).items()}

    def save(self, state: dict) -> None:
        self.checkpointer.save(self.path, state)

    def restore(self, into: dict | None) -> dict:
        return self.checkpointer.restore(self.path)

    def as_torch(self, found: dict, like: dict) -> dict:
        return states.nested({name: torch.as_tensor(array) for name, array in found.items()}, like)


class OrbaxFiles(Orbax):
    uses_ocdbt = False


class Stepping(Client):
    """Saves step after step to a local folder. Only `wait` waits for what can go on in the background."""

    def __init__(self, url: str, endpoint: str) -> None:
        self.folder, self.step = Path(url), 0
        self.folder.mkdir()

    def save(self, state: dict) -> None:
        self.step += 1
        self.write(state, self.folder / str(self.step))

    def wait(self) -> None:
        os.sync()


class TorchFile(Stepping):
    def write(self, state: dict, path: Path) -> None:
        torch.save(state, path)

    def restore(self, into: dict) -> dict:
        return torch.load(self.folder / str(self.step), mmap=True)


class SafetensorsFile(Stepping):
    def write(self, state: dict, path: Path) -> None:
        safetensors.torch.save_file(states.flat(state), path)

    def restore(self, into: dict) -> dict:
        return states.nested(safetensors.torch.load_file(self.folder / str(self.step)), into)


class DcpAsync(Stepping):
    """With a stager that keeps its memory from save to save. Its other speed-ups need a GPU."""

    def __init__(self, url: str, endpoint: str) -> None:
        super().__init__(url, endpoint)
        self.stager = DefaultStager(StagingOptions(False, False, False, False))

    def write(self, state: dict, path: Path) -> None:
        self.pending = dcp.async_save(state, checkpoint_id=path, async_stager=self.stager, no_dist=True)

    def wait(self) -> None:
        self.pending.result()

    def restore(self, into: dict) -> dict:
        dcp.load(into, checkpoint_id=self.folder / str(self.step))
        return into


class WarmfsBackground(Warmfs):
    step = 0

    def save(self, state: dict) -> None:
        self.step += 1
        self.manager.save(self.step, state, wait=False)

    def wait(self) -> None:
        self.manager.wait()
