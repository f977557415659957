"""The lines that saves, restores and removals log at INFO. `started` is a time of `time.monotonic`."""

import time
from collections.abc import Collection

from warmfs.checkpoint.run.folder import Run, Step
from warmfs.errors import logger
from warmfs.options import size_text

_MAX_NAMED_STEPS = 20


def log_save(run: Run, step: int, size: int, copied: int, started: float) -> None:
    share = f", of which {size_text(copied)} were copied in the store" if copied else ""
    logger.info("Saved step %d to %r: %s%s", step, run.url, _amount(size, started), share)


def log_restore(run: Run, step: Step, tensors: Collection[str], started: float) -> None:
    size = sum(step.manifest.tensors[name].size for name in tensors)
    logger.info("Restored step %d from %r: %s", step.number, run.url, _amount(size, started))


def log_removal(action: str, run: Run, steps: Collection[int], size: int, started: float) -> None:
    if len(steps) > _MAX_NAMED_STEPS:
        which = f"{len(steps):,} steps between {min(steps)} and {max(steps)}"
    else:
        which = f"{'step' if len(steps) == 1 else 'steps'} {', '.join(map(str, sorted(steps)))}"
    logger.info("%s %s from %r: %s", action, which, run.url, _amount(size, started))


def _amount(size: int, started: float) -> str:
    return f"{size_text(size)} in {time.monotonic() - started:.2f} s"
