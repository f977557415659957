"""All that the `warmfs checkpoint` command needs: listing, showing, verifying and pruning a run's steps."""

import errno
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from warmfs.checkpoint import fetch
from warmfs.checkpoint.errors import UNREADABLE, brief
from warmfs.checkpoint.run.folder import Run, Step
from warmfs.checkpoint.run.retention import Retention, RetentionPolicy
from warmfs.checkpoint.run.survey import Summary
from warmfs.checkpoint.state.encoder import key_text
from warmfs.checkpoint.state.tree import (
    ArrayRef,
    BytesRef,
    ChunkedRef,
    NumpyScalar,
    Typed,
    children_of,
    content_of,
)
from warmfs.client import Client
from warmfs.errors import os_error
from warmfs.runtime import loop


class StepInfo(NamedTuple):
    number: int
    mtime: float | None
    size: int
    metrics: dict[str, float]
    metadata: dict[str, str]
    tensor_count: int


class Node(NamedTuple):
    """A part of a saved state: a tensor if it has a shape, a container if it has children, or a value."""

    kind: str  # An element type, or the name of a Python type.
    text: str = ""
    shape: list[int] | None = None
    size: int = 0
    children: "list[tuple[str | int, Node]] | None" = None


class Admin:
    """A method that goes through several steps gives an error in place of each that cannot be read."""

    def __init__(self, client: Client, root: str) -> None:
        self._run = Run(client, root)

    def steps(self) -> list[int]:
        """A folder with no step gives an empty list, and a mistyped one an error."""
        run = self._run
        if not (steps := run.steps()) and not loop.run(run.client.info(run.root, fresh=True)).is_directory:
            raise os_error(errno.ENOTDIR, run.url)
        return steps

    def describe(self, numbers: list[int], on_step: Callable[[], None]) -> list[StepInfo | OSError]:
        """Steps that retention has just removed are left out."""
        run, root = self._run, self._run.list_root()

        def read(number: int) -> StepInfo | OSError | None:
            try:
                step = run.read(number) if root.folders else run.read_root(root)
            except UNREADABLE as error:
                return error
            on_step()
            return step and _info(step)

        return list(filter(None, run.client.workers.map(read, numbers)))

    def show(self, number: int | None) -> tuple[StepInfo, Node]:
        return self._run.with_step(number, lambda step: (_info(step), _node(step.manifest.state)))

    def verify(
        self, number: int | None, meter: Callable[[StepInfo], Any], *, every_step: bool
    ) -> Iterator[StepInfo | OSError]:
        """`meter` gives a context whose `advance` is told of a step's bytes as they are read."""

        def verify_step(step: Step) -> StepInfo:
            with meter(info := _info(step)) as progress:
                fetch.verify(self._run, step, progress.advance)
            return info

        numbers: list[int | None] = [*self._run.steps()] if every_step else [number]
        for each in numbers or [None]:  # With no step at all, asking for the latest says so.
            try:
                yield self._run.with_step(each, verify_step)
            except UNREADABLE as error:
                yield error
            except FileNotFoundError:
                if not every_step or each is None:  # Otherwise retention has just removed it.
                    raise

    def surplus(self, **policy: Any) -> dict[int, Summary]:
        """The steps that these `keep_` settings do not keep, oldest first."""
        retention = Retention(self._run, RetentionPolicy.parse(**policy))
        if not self._run.steps():
            raise os_error(errno.ENOENT, self._run.url, "There is no checkpoint")
        return retention.surplus()

    def remove(self, step: int, summary: Summary) -> bool:
        """False if the step has been saved anew since `surplus`. No saver at work is disturbed."""
        if is_removed := self._run.remove_step(step, summary.entry, summary.shard_sizes):
            self._run.remove_if_empty(step)
        return is_removed


def _info(step: Step) -> StepInfo:
    size, found = sum(step.shard_sizes.values()), step.manifest
    return StepInfo(step.number, step.entry.mtime, size, found.metrics, found.metadata, len(found.tensors))


def _node(value: Any) -> Node:
    match value := content_of(value):
        case Typed():
            return Node(brief(value.name.rpartition(".")[2])[1:-1], brief(value.content))
        case ArrayRef():
            return Node(value.dtype, shape=list(value.shape), size=value.tensor.size)
        case ChunkedRef():
            size = sum(chunk.tensor.size for chunk in value.chunks.values())
            return Node(value.dtype, shape=list(value.shape), size=size)
        case BytesRef():
            return Node("bytes", shape=[value.tensor.size], size=value.tensor.size)
        case NumpyScalar():
            return Node(value.dtype)
        case int() if value.bit_length() > 128:
            return Node("int", f"{value.bit_length():,} bits")
    if (children := children_of(value)) is None:
        return Node(type(value).__name__, brief(value))
    nodes = [
        (key if type(key) is int and key.bit_length() <= 64 else key_text(key), _node(child))
        for key, child in children.items()
    ]
    return Node("list" if isinstance(value, list | tuple) else "dict", children=nodes)
