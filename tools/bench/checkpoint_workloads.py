"""The runs of the checkpoints section. Each has a process to itself."""

import itertools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import requests
import torch

from tools.bench import checkpoint_clients, states
from tools.bench.checkpoint_clients import Client, Warmfs
from tools.bench.memory import peak_memory, touch_memory
from tools.bench.origin import CERTIFICATE_VARIABLES
from tools.isolation import isolate

URL = "s3://bench/run"

Run = dict[str, float]


class Workloads:
    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint

    def save(self, client: str, url: str, copies: int) -> Run:
        """The restore that follows it, in another process, is its check."""
        state = states.scaled(states.stored(copies), states.factors(copies))
        saver = self._connect(client, url, is_in_place=True)
        state = saver.adopt(state)
        return self._timed(saver, lambda: saver.save(state))[1]

    def restore(self, client: str, url: str, is_in_place: bool, copies: int) -> Run:
        expected = states.stored(copies)
        into = states.blank(expected) if is_in_place else None
        given = states.tensors(into)
        restorer = self._connect(client, url, is_in_place)
        found, run = self._timed(restorer, lambda: restorer.restore(into))
        found = restorer.as_torch(found, expected)
        _check(states.is_same(found, expected, states.factors(copies)), f"{client} restored the wrong state")
        _check(not any(tensor.isnan().any() for tensor in given), f"{client} left a given tensor unfilled")
        return run | {"growth": run["growth"] - (0 if is_in_place else states.size(expected))}

    def stall(self, client: str, url: str, saves: int) -> Run:
        """How long each save keeps the caller waiting, when the one before it has ended."""
        state, seconds = states.scaled(states.stored(), 1), []
        saver = self._connect(client, url, is_in_place=True)
        for _ in range(saves):
            _touch_memory(saver)
            started = time.perf_counter()
            saver.save(state)
            seconds.append(time.perf_counter() - started)
            # As training would: a save that had not taken its copy by now would fail the check.
            for tensor in states.tensors(state):
                tensor.mul_(2)
            saver.wait()
        is_right = states.is_same(saver.restore(state), states.stored(), 2 ** (saves - 1))
        _check(is_right, f"{client} kept the wrong state")
        return {"first": seconds[0], "later": statistics.median(seconds[1:])}

    def fine_tune(self, first: int, last: int) -> list[Run]:
        """Earlier steps are trained again, not restored, so the manager knows only what the store says."""
        manager, runs = Warmfs(URL, self.endpoint).manager, []
        for step, state in itertools.islice(enumerate(states.fine_tuning(), 1), first - 1, last):
            self._report()
            manager.save(step, state, wait=True)
            report = self._report()
            found = Warmfs(URL, self.endpoint).manager.restore(step)
            _check(states.is_same(found, state), f"Fine-tuning's save {step} kept the wrong state")
            trained = states.size([moments["exp_avg"] for moments in state["optimizer"]["state"].values()])
            sizes = {"size": states.size(state), "changed": trained + states.size(state["optimizer"])}
            runs.append(report | sizes | {"trainable": trained / states.size(state["model"])})
        return runs

    def _connect(self, client: str, url: str, is_in_place: bool) -> Any:
        """A small round trip elsewhere in the store comes first, for late imports and credentials."""
        elsewhere, small = f"{url}-{time.time_ns()}", {"tensor": torch.ones(4)}
        first = (kind := getattr(checkpoint_clients, client))(elsewhere, self.endpoint)
        first.save(first.adopt(small))
        first.wait()
        first.restore(small if is_in_place else None)
        return kind(url, self.endpoint)

    def _timed(self, client: Client, work: Callable[[], Any]) -> tuple[Any, Run]:
        _touch_memory(client)
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from what is resident now.
        self._report()
        memory, cpu, started = peak_memory(), time.process_time(), time.perf_counter()
        result = work()
        run = {
            "seconds": time.perf_counter() - started,
            "cpu": time.process_time() - cpu,
            "growth": peak_memory() - memory,
        }
        return result, run | self._report()

    def _report(self) -> Run:
        report = requests.get(f"{self.endpoint}/report").json()
        return {name: report[name] for name in ("requests", "sent", "received")} | {
            "origin_cpu": report["cpu"]
        }


def _touch_memory(client: Client) -> None:
    touch_memory(int(client.states_of_memory * states.PATH.stat().st_size) // 2**20 * 2**20)


def _check(is_right: bool, complaint: str) -> None:
    if not is_right:
        raise AssertionError(complaint)


def make() -> Path:
    return states.make()


def measure(workload: str, arguments: dict[str, Any], endpoint: str, authorities: str) -> Any:
    isolate()
    os.environ.update(dict.fromkeys(CERTIFICATE_VARIABLES, authorities))
    return getattr(Workloads(endpoint), workload)(**arguments)
