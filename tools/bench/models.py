"""A cold load of a safetensors model into PyTorch, beside Run:ai Model Streamer and a plain read."""

import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import requests

import warmfs
from tools.bench import origin
from tools.bench.data import MIB
from tools.bench.sites import Site, crc
from tools.bench.tables import row, table
from tools.bench.timing import Clock
from tools.isolation import KEY, NOWHERE, SECRET

LEAST_SPEED = 1.2
PATIENCE_SECONDS = 300
ROWS = {"distilgpt2": "distilgpt2, one file", "shards": "A Llama of 1 GiB in 4 shards"}
STREAMER, PLAIN = "runai", "plain"
# Its clients, and the MiB that each asks for at once. The first is used; `--only model_settings` times all.
STREAMER_SETTINGS = [(4, 5), (2, 5), (2, 8), (1, 8), (4, 16), (8, 8), (16, 8)]

Entrant = tuple[str, tuple[int, ...]]


def run(
    repeats: int, rows: list[str] | None, skip: list[str], *, all_settings: bool = False
) -> Iterator[str]:
    """Prints the table, and gives the targets that were missed."""
    entrants: list[Entrant] = [("warmfs", ())]
    entrants += [(STREAMER, each) for each in STREAMER_SETTINGS[: None if all_settings else 1]]
    entrants = [each for each in [*entrants, (PLAIN, ())] if each[0] not in skip]
    table("Cold load", "Client", "Seconds", "Our speed", "Requests", "CPU s", "Origin CPU s", "MiB grown")
    with origin.running(room=1536 * MIB) as endpoint:
        for name in rows or ROWS:
            requests.delete(f"{endpoint}/").raise_for_status()  # The origin has room for one model.
            files, digest = _in_new_process(_stock, endpoint, name)
            rounds = [
                [_in_new_process(_measure, endpoint, each, name, files, digest) for each in entrants]
                for _ in range(repeats)
            ]
            runs = [
                {key: statistics.median(run[key] for run in own) for key in own[0]}
                for own in zip(*rounds, strict=True)
            ]
            for (client, settings), run in zip(entrants, runs, strict=True):
                speed, label = run["seconds"] / runs[0]["seconds"], f"{client} {settings or ''}".strip()
                costs = f"{run['requests']:.0f}", f"{run['cpu']:.2f}", f"{run['origin_cpu']:.2f}"
                row(
                    ROWS[name],
                    label,
                    f"{run['seconds']:.3f}",
                    f"{speed:.2f}x",
                    *costs,
                    f"{run['growth'] / MIB:.0f}",
                )
                if client == STREAMER and speed < LEAST_SPEED:
                    yield f"{ROWS[name]} loads {speed:.2f}x as fast as with {label}, not {LEAST_SPEED}x"


def _in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """It is forked from one that has only imported PyTorch, which takes longer than a load."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "warmfs.checkpoint", __name__])
    with context.Pool(1) as pool:  # It ends its process on the way out, also after Ctrl-C.
        return pool.apply_async(work, arguments).get(PATIENCE_SECONDS)


def _stock(endpoint: str, name: str) -> tuple[list[str], int]:
    """Returns the URLs of the model's files, and its digest."""
    import torch

    from warmfs.checkpoint import load_safetensors, save_safetensors

    if name == "distilgpt2":
        from huggingface_hub import hf_hub_download

        tensors = load_safetensors(
            hf_hub_download("distilbert/distilgpt2", "model.safetensors"), framework="torch"
        )
    else:
        torch.manual_seed(0)
        layer = dict.fromkeys(["q", "o"], (2048, 2048)) | dict.fromkeys(["k", "v"], (512, 2048))
        layer |= {"gate": (8192, 2048), "up": (8192, 2048), "down": (2048, 8192), "norm": (2048,)}
        shapes = {f"layers.{n}.{key}": shape for n in range(8) for key, shape in layer.items()}
        tensors = {
            key: torch.randint(2**14, shape, dtype=torch.int16).view(torch.bfloat16)
            for key, shape in (shapes | {"embed": (24_000, 2048)}).items()
        }
    save_safetensors({"w": torch.ones(4)}, "s3://bench/tiny.safetensors", endpoint_url=endpoint)
    size = "280MiB" if name == "shards" else None
    save_safetensors(tensors, f"s3://bench/{name}", config={}, max_shard_size=size, endpoint_url=endpoint)
    found = warmfs.filesystem("s3", endpoint_url=endpoint).find(f"bench/{name}")
    return [f"s3://{each}" for each in found if each.endswith(".safetensors")], _digest(tensors)


def _measure(endpoint: str, entrant: Entrant, name: str, files: list[str], digest: int) -> dict[str, float]:
    """Only warmfs has to find the files in the folder, and only the streamer checks no checksum."""
    client, settings = entrant
    load = {"warmfs": _warmfs, STREAMER: _streamer, PLAIN: _plain}[client](endpoint, *settings)
    load(tiny := "s3://bench/tiny.safetensors", [tiny])
    clock = Clock(Site("origin", endpoint), seed=0, is_busy=False)
    with clock.timed(1024 * MIB):
        tensors = load(f"s3://bench/{name}", files)
    if client != PLAIN and _digest(tensors) != digest:
        raise RuntimeError(f"{client} loaded the wrong tensors")
    return clock.result


def _warmfs(endpoint: str) -> Callable[..., Any]:
    from warmfs.checkpoint import load_safetensors

    return lambda url, files: load_safetensors(url, framework="torch", endpoint_url=endpoint)


def _plain(endpoint: str) -> Callable[..., Any]:
    fs = warmfs.filesystem("s3", endpoint_url=endpoint, cache_bytes=0)
    return lambda url, files: fs.cat(files)


def _streamer(endpoint: str, clients: int, chunk: int) -> Callable[..., Any]:
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_EC2_METADATA_SERVICE_ENDPOINT=NOWHERE,
        RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
        RUNAI_STREAMER_CONCURRENCY=str(clients),
        RUNAI_STREAMER_OBJ_CONCURRENCY=str(clients),
        RUNAI_STREAMER_CHUNK_BYTESIZE=str(chunk * MIB),
        RUNAI_STREAMER_MEMORY_LIMIT="-1",
    )
    from runai_model_streamer import SafetensorsStreamer
    from runai_model_streamer.s3_utils.s3_utils import S3Credentials

    credentials = S3Credentials(KEY, SECRET, region_name="us-east-1", endpoint=endpoint)
    streamer = SafetensorsStreamer().__enter__()

    def load(url: str, files: list[str]) -> dict[str, Any]:
        streamer.stream_files(files, credentials)
        return dict(streamer.get_tensors())

    return load


def _digest(tensors: dict[str, Any]) -> int:
    import torch

    value = 0
    for key in sorted(tensors):
        value = crc(memoryview(tensors[key].reshape(-1).view(torch.uint8).numpy()), value)
    return value
