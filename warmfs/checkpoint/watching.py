"""Waiting for new steps, as an evaluator does."""

from collections.abc import Iterator

from warmfs.checkpoint.run import Run


def watch(run: Run, after: int | None, patience: float, pause: float) -> Iterator[int]:
    """Each look is fresh, so a slow caller is not given steps that retention has removed meanwhile."""
    clock, last = run.backend.options.clock, -1 if after is None else after
    deadline = clock.now_seconds() + patience
    while True:
        if (step := run.step_after(last)) is not None:
            yield (last := step)
            deadline = clock.now_seconds() + patience
        elif (left := deadline - clock.now_seconds()) > 0:
            clock.sleep(min(pause, left))
        else:
            return
