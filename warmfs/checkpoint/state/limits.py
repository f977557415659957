"""The limits that bound the time and memory that a manifest can cost, and the counting that enforces them.

A save applies the same ones, so it never writes what a restore would refuse.
"""

import contextlib
import gc
import os
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from warmfs.checkpoint.errors import Incompatible, Malformed
from warmfs.options import MIB, parse_flag, parse_variable

MAX_VALUES = 10_000_000  # In the JSON, where a list or an object counts as one too.
MAX_CONTAINERS = 3_000_000
MAX_TENSORS = 500_000
MAX_SHARDS = 100_000
MAX_INT_BITS = 2**20
MAX_EQUAL_HASHES = 64  # Filling a dict or a set takes the square of this.
VARIABLE = "WARMFS_TRUST_MANIFESTS"

_MAX_JSON_DEPTH = 256  # A level of a state takes up to three.
_LONG_NUMBER = b"0" * 64  # Converting decimal digits takes quadratic time.
_ALL_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_BRACKETS_TO_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))

_pauses: set[object] = set()  # Those that are to turn the collector on again.


class TooLarge(Incompatible):
    """Says which limit is passed, and how to lift it. The step may be sound, so this is no damage."""


def check(count: int, limit: int, what: str) -> None:
    if count > limit and not parse_variable(parse_flag, VARIABLE):
        raise TooLarge(f"it has more than {limit:,} {what} ({VARIABLE}=1 lifts this limit)")


def check_hashes(keys: Collection[Any]) -> None:
    """Anyone can choose numbers, or tuples of them, that have one hash. That is not so for strings."""
    if len(keys) > MAX_EQUAL_HASHES and set(map(type, keys)) != {str}:
        hashes = np.sort(np.fromiter(map(hash, keys), np.int64, len(keys)))
        if (hashes[MAX_EQUAL_HASHES:] == hashes[:-MAX_EQUAL_HASHES]).any():
            check(len(keys), MAX_EQUAL_HASHES, "keys or members with one hash")


def check_json(data: bytes) -> None:
    """Count what parsing would make, in little memory, and stop as soon as it is too much."""
    if not data.isascii():  # One wide character would quadruple the memory of the text.
        raise Malformed("it is not JSON in ASCII")
    quotes = commas = containers = depth = 0
    escape = b""
    for start in range(0, len(data), MIB):
        if b"\\" in (piece := escape + data[start : start + MIB]):
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        syntax = b"".join(parts[quotes % 2 :: 2])  # All that lies outside the strings.
        if _LONG_NUMBER in syntax.translate(_ALL_DIGITS_TO_ZERO):
            raise Malformed(f"it is not JSON of this format: a number has {len(_LONG_NUMBER)} digits or more")
        if steps := syntax.translate(_BRACKETS_TO_STEPS, _NOT_BRACKETS):
            depths = np.frombuffer(steps, np.int8).cumsum(dtype=np.int32)
            if depth + int(depths.max()) > _MAX_JSON_DEPTH:
                raise Malformed("it is nested too deeply")
            depth += int(depths[-1])
        quotes += len(parts) - 1
        commas += syntax.count(b",")
        containers += steps.count(1)
        check(containers, MAX_CONTAINERS, "lists and objects")
        check(max(commas + containers, quotes // 4), MAX_VALUES, "values")


@contextlib.contextmanager
def pausing_collector(is_worthwhile: bool = True) -> Iterator[None]:
    """Making a million lists sets off many full collections, which find nothing and take most of the time."""
    if not (is_worthwhile and gc.isenabled()):
        yield
        return
    _pauses.add(pause := object())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _end_pauses() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_end_pauses)
