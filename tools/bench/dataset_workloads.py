"""One run of a data loader, for a fresh process.

An epoch's time includes listing the files and starting the workers.
"""

import functools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import s3torchconnector
import torch

import warmfs.data
import warmfs.data.datasets
import warmfs.stores.s3.store
from tools.bench.memory import touch_memory
from tools.bench.sites import Site, crc

WORKERS = 2


class LocalFiles(torch.utils.data.Dataset):
    def __init__(self, folder: str, prefix: str) -> None:
        self.paths = sorted(f"{folder}/{name}" for name in os.listdir(folder) if name.startswith(prefix))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> bytes:
        with open(self.paths[index], "rb") as file:
            return file.read()


def local(job: dict, site: Site) -> dict:
    return {"dataset": LocalFiles(job["folder"], job["prefix"]), "shuffle": True}


def ours(job: dict, site: Site) -> dict:
    options = {"endpoint_url": site.endpoint, "cache_dir": job["cache"]}
    snapshot = warmfs.data.Snapshot.take(f"s3://{site.root}/{job['prefix']}*", keep_at=job["kept"], **options)
    if job["style"] == "iterable":
        return {"dataset": warmfs.data.IterableDataset(snapshot, _data_of, batch_size=job["batch"])}
    dataset = warmfs.data.MapDataset(snapshot, _data_of)
    return {"dataset": dataset, "sampler": warmfs.data.Sampler(dataset)}


def connector(job: dict, site: Site) -> dict:
    """Its samples are readers, which wait for the store. With `threads`, a batch's do so in parallel."""
    config = s3torchconnector.S3ClientConfig(throughput_target_gbps=job["gigabits"], force_path_style=True)
    given = {"region": site.region, "endpoint": site.endpoint, "s3client_config": config}
    if not job["threads"]:
        given["transform"] = lambda reader: reader.read()
    url = f"s3://{site.root}/{job['prefix']}"
    if job["style"] == "iterable":
        return {"dataset": s3torchconnector.S3IterableDataset.from_prefix(url, enable_sharding=True, **given)}
    return {"dataset": s3torchconnector.S3MapDataset.from_prefix(url, **given), "shuffle": True}


def _data_of(sample: warmfs.data.Sample) -> bytes:
    return sample.data


_threads = functools.cache(ThreadPoolExecutor)


def _collate(is_delivered: bool, threads: int, batch: list) -> list:
    if not isinstance(batch[0], bytes):
        batch = list(_threads(threads).map(lambda reader: reader.read(), batch))
    return batch if is_delivered else list(map(crc, batch))


def measure(job: dict) -> dict[str, float]:
    site, make = Site(*job["site"]), globals()[job["client"]]
    collate = functools.partial(_collate, job["is_delivered"], job["threads"])
    touch_memory(job["touched"])
    site.report()
    started, before, total, count = time.perf_counter(), os.times(), 0, 0
    workers = {"num_workers": WORKERS, "multiprocessing_context": "fork", "collate_fn": collate}
    loader = torch.utils.data.DataLoader(**make(job, site), batch_size=job["batch"], **workers)
    for batch in loader:
        total += sum(map(crc, batch) if job["is_delivered"] else batch)
        count += len(batch)
    seconds, cpu = time.perf_counter() - started, sum(os.times()[:4]) - sum(before[:4])
    if total != int(Path(job["folder"], f"sum-{job['prefix']}").read_text()):
        sys.exit(f"{job['client']} gave the wrong samples")
    return {"speed": count / seconds, "cpu": cpu / count, "requests": site.report()["requests"]}
