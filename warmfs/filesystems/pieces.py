"""What is missing of a read, and how it is grouped into requests."""

from typing import NamedTuple

from warmfs.buffers import allocate_together
from warmfs.cache.blocks import Block


class Piece(NamedTuple):
    """Bytes to fetch: a whole claimed block or, with no block, just what the caller wants of one."""

    start: int
    end: int
    block: Block | None


def join_adjacent(pieces: list[Piece], most_bytes: float, *, aligned: bool = False) -> list[list[Piece]]:
    """`aligned` runs start at multiples of `most_bytes`, so that all processes cut an object alike."""
    runs: list[list[Piece]] = []
    for piece in pieces:
        if aligned and not piece.start % most_bytes:
            runs.append([piece])
        elif runs and runs[-1][-1].end == piece.start and piece.end - runs[-1][0].start <= most_bytes:
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs


def give_memory(run: list[Piece]) -> None:
    lacking = {block: end - start for start, end, block in run if block and not block.memory}
    for block, memory in zip(lacking, allocate_together([*lacking.values()]), strict=True):
        block.memory = memory
