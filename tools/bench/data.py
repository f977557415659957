"""The files that the workloads read. Each set is made only when a chosen row needs it."""

import os
import random
from collections.abc import Iterable
from pathlib import Path

MIB = 2**20
SIZES = {"tiny": 4, "small": 4000, "short": 64 * MIB, "half": 256 * MIB, "object": 512 * MIB}
PIECES = [f"piece{index}" for index in range(2500)]
PIECE_BYTES = 48 * 1024
ROW_GROUPS, ROWS_PER_GROUP, COLUMNS = 16, 98_304, [f"column{index}" for index in range(20)]


def make(folder: Path, sets: Iterable[str]) -> None:
    writers = {"model": _write_model, "table": _write_table, "table.parquet": _write_table}
    writers |= dict.fromkeys(PIECES, _write_piece)
    if missing := [name for name in names(sets) if not (folder / name).exists()]:
        for name in missing:
            writers.get(name, _write_sized)(folder / name)
        os.sync()  # Or writing the new files back to disk would compete with the first runs.


def names(sets: Iterable[str]) -> list[str]:
    return [name for each in {"tiny", *sets} for name in (PIECES if each == "pieces" else [each])]


def _write_piece(path: Path) -> None:
    _write_random(path, PIECE_BYTES)


def _write_sized(path: Path) -> None:
    _write_random(path, SIZES[path.name])


def _write_random(path: Path, size: int) -> None:
    generator = random.Random(path.name)
    with open(path, "wb") as file:
        file.writelines(generator.randbytes(min(MIB, size - offset)) for offset in range(0, size, MIB))


def _write_model(path: Path) -> None:
    """384 MiB in the shapes of a transformer: an embedding, then layers of matrices and small vectors."""
    import torch

    torch.manual_seed(0)
    shapes = [(24576, 1024)] + [(3072, 1024), (1024, 1024), (4096, 1024), (1024, 4096), (1024,), (4096,)] * 6
    torch.save({f"tensor{index}": torch.rand(shape) for index, shape in enumerate(shapes)}, path)


def _write_table(path: Path) -> None:
    """240 MiB of random doubles, 12 MiB a column."""
    import numpy
    import pyarrow.parquet

    generator = numpy.random.default_rng(0)
    table = pyarrow.table({name: generator.random(ROW_GROUPS * ROWS_PER_GROUP) for name in COLUMNS})
    pyarrow.parquet.write_table(table, path, row_group_size=ROWS_PER_GROUP, use_dictionary=False)
