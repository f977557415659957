"""Hits of the real disk tier in training's loops, beside simple policies that are only simulated."""

import random
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import warmfs
from tools.bench.tables import row, table

CACHE_OBJECTS = 256
OBJECT_BYTES = 256 * 1024

Touch = Callable[[str], bool]  # Reads an object, and says whether that hit.


class Scenario(NamedTuple):
    title: str
    epochs: list[tuple[str, float]]  # A dataset, and its size as a multiple of the cache's.
    scored: int  # The worst of this many last epochs counts.
    targets: tuple[float, float] = (0, 0)  # In order, and shuffled.


_OLD, _LOOP, _NEW = ("old", 1.25), ("loop", 2), ("new", 0.9)
SCENARIOS = [
    Scenario("1.25x the cache, epochs 3 to 6", [_OLD] * 6, 4),
    Scenario("2x", [_LOOP] * 6, 4, (0.4, 0.35)),
    Scenario("4x", [("huge", 4)] * 6, 4),
    Scenario("2x, in a cache that another loop has filled", [_OLD] * 3 + [_LOOP] * 6, 4, (0.4, 0.35)),
    Scenario("Then a new dataset of 0.9x, pass 2", [_LOOP] * 4 + [_NEW] * 2, 1),
    Scenario("The same, pass 4", [_LOOP] * 4 + [_NEW] * 4, 1, (0.9, 0.9)),
    Scenario("Back to an evicted one of 0.9x, pass 2", [_NEW] * 2 + [_LOOP] * 3 + [_NEW] * 2, 1),
    Scenario("The same, pass 4", [_NEW] * 2 + [_LOOP] * 3 + [_NEW] * 4, 1, (0.9, 0.9)),
]


def _simulated(victim_of: Callable[[OrderedDict], str | None]) -> Touch:
    held: OrderedDict[str, None] = OrderedDict()

    def touch(name: str) -> bool:
        if name in held:
            held.move_to_end(name)
            return True
        if len(held) == CACHE_OBJECTS:
            held.pop(victim_of(held), None)
        if len(held) < CACHE_OBJECTS:
            held[name] = None
        return False

    return touch


def _real(folder: str) -> Touch:
    fs = warmfs.filesystem(
        "memory", cache_bytes=0, cache_dir=folder, cache_dir_bytes=CACHE_OBJECTS * OBJECT_BYTES
    )

    def touch(name: str) -> bool:
        fetched = fs.stats().bytes_fetched
        fs.cat_file(name)
        return fs.stats().bytes_fetched == fetched

    return touch


def _names(dataset: str, share: float) -> list[str]:
    return [f"/eviction/{dataset}/{index}" for index in range(int(share * CACHE_OBJECTS))]


def _score(scenario: Scenario, touch: Touch, *, is_shuffled: bool) -> float:
    generator, shares = random.Random(0), []
    for epoch in scenario.epochs:
        names = _names(*epoch)
        if is_shuffled:
            generator.shuffle(names)
        shares.append(sum(map(touch, names)) / len(names))
    return min(shares[-scenario.scored :])


def run() -> list[str]:
    datasets = {epoch for scenario in SCENARIOS for epoch in scenario.epochs}
    names = [name for dataset in datasets for name in _names(*dataset)]
    warmfs.filesystem("memory").pipe(dict.fromkeys(names, bytes(OBJECT_BYTES)))
    generator = random.Random(1)
    rivals = {
        "LRU": lambda held: next(iter(held)),
        "Random": lambda held: generator.choice(list(held)),
        "Never replace": lambda held: None,
    }
    table("Hits in %, ordered / shuffled", *rivals, "warmfs")
    misses = []
    for scenario in SCENARIOS:
        scores = [
            [_score(scenario, _simulated(rival), is_shuffled=order) for order in (False, True)]
            for rival in rivals.values()
        ]
        with tempfile.TemporaryDirectory(prefix="warmfs-bench-cache-") as folder:
            ours = [
                _score(scenario, _real(f"{folder}/{order}"), is_shuffled=order) for order in (False, True)
            ]
        row(scenario.title, *(" / ".join(f"{100 * share:.0f}" for share in pair) for pair in [*scores, ours]))
        if any(share < target for share, target in zip(ours, scenario.targets, strict=True)):
            misses.append(f"{scenario.title}: too few hits")
    return misses
