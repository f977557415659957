"""`checkpoint list`, `show`, `verify`, `export` and `prune`. They print what is found and done."""

from collections.abc import Iterator
from typing import Any

import click

from warmfs.checkpoint.admin import Admin, Node, StepInfo
from warmfs.checkpoint.run.folder import Run
from warmfs.checkpoint.safetensors.export import Export
from warmfs.checkpoint.safetensors.weights import read_documents
from warmfs.cli.arguments import Location, locate
from warmfs.cli.output import Failures, ProgressBar, counted, finite, show, show_json, show_table, time_text
from warmfs.options import size_text

# A longer container without tensors is shown in one line. A random generator's state has hundreds of items.
_MAX_PLAIN_CHILDREN = {"list": 8, "dict": 64}
_MAX_TEXT = 200

Row = tuple[str, str, str, str]


def list_steps(url: str, *, as_json: bool) -> None:
    admin = _open(url)
    numbers = admin.steps()
    with ProgressBar("Reading", len(numbers), in_bytes=False) as bar:
        found = admin.describe(numbers, lambda: bar.advance(1))
    steps = [each for each in found if isinstance(each, StepInfo)]
    if as_json:
        show_json(list(map(_as_json, steps)))
    elif steps:
        show_table([("STEP", "SAVED", "SIZE", "METRICS"), *map(_step_row, steps)], right=[0, 2])
    elif not numbers:
        show(["No checkpoints"])
    with Failures() as failures:
        for error in (each for each in found if isinstance(each, OSError)):
            failures.add(error)


def show_step(url: str, *, step: int | None, as_json: bool) -> None:
    info, state = _open(url).show(step)
    if as_json:
        show_json(_as_json(info) | {"tensors": list(_tensors(state, []))})
        return
    number, saved, size, metrics = _step_row(info)
    show([", ".join(filter(None, [f"Step {number}", f"saved {saved}", size, metrics]))])
    show([*(f"{name}: {_shortened(text)}" for name, text in info.metadata.items()), ""])
    nodes = state.children if state.children and not _is_folded(state) else [("state", state)]
    show_table((row for key, node in nodes for row in _state_rows(key, node, 0)), right=[3])


def verify(url: str, *, step: int | None, every_step: bool) -> None:
    if every_step and step is not None:
        raise click.UsageError("--step and --all contradict each other")
    results = _open(url).verify(
        step, lambda info: ProgressBar(f"Step {info.number}", info.size), every_step=every_step
    )
    with Failures() as failures:
        for result in results:
            if isinstance(result, OSError):
                failures.add(result)
            else:
                tensors = counted(result.tensor_count, "tensor")
                show([f"Step {result.number} is sound: {tensors}, {size_text(result.size)}"])


def export(url: str, target: str, *, step: int | None, config: str | None, **flags: Any) -> None:
    urls = [url, target, *filter(None, [config])]
    source, to, *configs = locate(urls, ["source", "target", "config"][: len(urls)], caches_paths=False)
    given = read_documents(configs[0].client, configs[0].name) if configs else {}
    job = Export(to.client, to.place, given=given, meter=lambda size: ProgressBar("Exporting", size), **flags)
    number, written = job.run(Run(source.client, _root_of(source)), step)
    tensors, files = counted(written.tensor_count, "tensor"), counted(written.file_count, "file")
    show([f"Exported step {number} to {to.url}: {tensors}, {size_text(written.size)}, in {files}"])


def prune(url: str, *, dry_run: bool, **flags: Any) -> None:
    if bool(flags["keep_best"]) != bool((flags["best_metric"] or "").strip()):
        raise click.UsageError("--keep-best and --best-metric go together")
    if flags["best_mode"] and not flags["keep_best"]:
        raise click.UsageError("--best-mode needs --keep-best")
    if flags["keep_best"] and not flags["best_mode"]:  # A wrong guess would delete the best for good.
        raise click.UsageError("--keep-best needs --best-mode: min, as for a loss, or max, as for a score")
    if not (flags["keep_last"] or flags["keep_every"] or flags["keep_best"]):
        raise click.UsageError("Say which steps stay, with --keep-last, --keep-every or --keep-best")
    admin = _open(url)
    surplus = admin.surplus(**flags)
    with ProgressBar("Deleting", len(surplus), in_bytes=False, enabled=not dry_run) as bar:
        for step, summary in surplus.items():
            if dry_run or admin.remove(step, summary):
                size = size_text(sum(summary.shard_sizes.values()))
                show([f"{'Would delete' if dry_run else 'Deleted'} step {step}, {size}"])
            bar.advance(1)
    if not surplus:
        show(["Nothing to delete"])


def _open(url: str) -> Admin:
    (location,) = locate([url])
    return Admin(location.client, _root_of(location))


def _root_of(location: Location) -> str:
    if not (root := location.name.rstrip("/") or location.client.driver.root):
        raise click.UsageError("The URL names no folder; expected one such as s3://my-bucket/run")
    return root


def _shortened(text: str) -> str:
    """A model's config would fill the screen."""
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}..."


def _as_json(step: StepInfo) -> dict[str, Any]:
    metrics = {name: finite(value) for name, value in step.metrics.items()}
    summary = {"step": step.number, "saved": time_text(step.mtime), "size": step.size}
    return summary | {"metrics": metrics, "metadata": step.metadata}


def _step_row(step: StepInfo) -> Row:
    metrics = " ".join(f"{name}={value:g}" for name, value in step.metrics.items())
    return str(step.number), time_text(step.mtime) or "-", size_text(step.size), metrics


def _state_rows(key: str | int, node: Node, depth: int) -> Iterator[Row]:
    """Each row has the key, the type, the shape or value, and the size."""
    label = "  " * depth + str(key)
    if node.shape is not None:
        yield label, node.kind, str(node.shape), size_text(node.size)
    elif node.children is None:
        yield label, node.kind, node.text, ""
    elif not node.children or _is_folded(node):
        yield label, node.kind, counted(len(node.children), "item"), ""
    else:
        sizes = [tensor["size"] for tensor in _tensors(node, [])]
        yield label, "", "", size_text(sum(sizes)) if sizes else ""
        for inner, child in node.children:
            yield from _state_rows(inner, child, depth + 1)


def _is_folded(container: Node) -> bool:
    is_long = len(container.children or ()) > _MAX_PLAIN_CHILDREN[container.kind]
    return is_long and not any(_tensors(container, []))


def _tensors(node: Node, path: list[str | int]) -> Iterator[dict[str, Any]]:
    if node.shape is not None:
        yield {"path": path, "dtype": node.kind, "shape": node.shape, "size": node.size}
    for key, child in node.children or ():
        yield from _tensors(child, [*path, key])
