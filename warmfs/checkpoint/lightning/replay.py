"""What a Lightning checkpoint lacks for a resumed run to equal an unbroken one: randomness, and data order.

Lightning stores no random state. On a resume it starts the loaders before it has told their samplers the
epoch, and it starts them from their first batch. So this starts them again, with the random state that they
first had, passes over the batches that are done, and then sets the random state of the checkpoint.

Lightning also drops what was due right after the checkpoint: a validation, and the step of a scheduler that
follows a metric. This has both done.
"""

import json
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from warmfs.errors import logger


class Replay:
    """One rank's part. It is made from a `record` to resume, and is told of the hooks of `fit`."""

    def __init__(self, record: dict[str, Any] | None = None) -> None:
        self._resumed = record  # Until the first batch.
        self._at_epoch_start: dict[str, Any] = record["at_epoch_start"] if record else {}

    def record(self, trainer: Any) -> dict[str, Any]:
        if self._resumed:
            return self._resumed
        metrics = trainer.callback_metrics.items()
        return {
            "now": _random_state(_loaders(trainer.fit_loop)),
            "at_epoch_start": self._at_epoch_start,
            "metrics": {name: each.cpu() for name, each in metrics if isinstance(each, torch.Tensor)},
            "is_validation_due": _is_validation_next(trainer),
            "due_schedulers": _schedulers_next(trainer),
        }

    def prepare(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        """Before Lightning reads its progress. It skips a validation unless the batch before has ended."""
        if self._resumed and self._resumed["is_validation_due"] and trainer.enable_validation:
            batches = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            for counts in (batches["total"], batches["current"]):
                counts["completed"] = counts["processed"]

    def before_loaders(self) -> None:
        """The loaders of the first epoch start as soon as they are made, with no hook in between."""
        if not self._resumed:
            self._at_epoch_start = _random_state([]) | {"is_first": True}
        elif self._at_epoch_start.get("is_first"):
            _set_random_state(self._at_epoch_start, [])

    def resume(self, trainer: Any) -> None:
        if not (record := self._resumed):
            return
        trainer.callback_metrics.update(record["metrics"])
        for index, config in enumerate(trainer.lr_scheduler_configs):
            if index in record["due_schedulers"] and config.monitor in record["metrics"]:
                metric = record["metrics"][config.monitor]
                trainer.lightning_module.lr_scheduler_step(config.scheduler, metric)
        record["due_schedulers"] = []
        is_validation_due = record["is_validation_due"] and trainer.enable_validation
        if not (is_validation_due and trainer.is_last_batch):
            self._place_loaders(trainer, record)
        if is_validation_due:
            _set_random_state(record["now"], _loaders(trainer.fit_loop))
            _reopen_validation(trainer.fit_loop.epoch_loop.val_loop)
            self._resumed = None

    def _place_loaders(self, trainer: Any, record: dict[str, Any]) -> None:
        loop, loaders = trainer.fit_loop, _loaders(trainer.fit_loop)
        epochs = loop.epoch_progress
        if loop.restarting and trainer.is_last_batch and epochs.current.processed == epochs.current.ready:
            # With max_steps, Lightning would reopen the finished epoch for one more batch.
            if epochs.current.completed < epochs.current.processed:
                epochs.increment_completed()
            for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
                each.on_iteration_done()
        done = loop.epoch_loop.batch_progress.current.processed
        if not loop.restarting or trainer.is_last_batch or not done:
            self.start_epoch(trainer)  # Lightning may leave that hook out.
            return
        if trainer.num_training_batches != float("inf") and not any(map(_is_stateful, loaders)):
            logger.info("Passing over the %d batches of this epoch that are done", done)
            if not self._at_epoch_start.get("is_first"):
                _set_random_state(self._at_epoch_start, loaders)
                _start_loaders(trainer)
            for _ in range(done):
                next(loop._data_fetcher.iterator, None)
        _set_random_state(record["now"], loaders)

    def start_epoch(self, trainer: Any) -> None:
        loaders = _loaders(trainer.fit_loop)
        if self._resumed:
            _set_random_state(self._resumed["now"], loaders)
        if self._resumed or trainer.current_epoch > 0:
            self._at_epoch_start = _random_state(loaders)
        if self._resumed and trainer.fit_loop.is_resuming:  # Otherwise Lightning is about to start them.
            _start_loaders(trainer)

    def start_batch(self) -> None:
        self._resumed = None

    def end_epoch(self, trainer: Any) -> None:
        """In the epoch that it resumed, Lightning would not step the schedulers that follow a metric."""
        trainer.fit_loop.on_iteration_done()


def _is_validation_next(trainer: Any) -> bool:
    """Whether a training batch is ending, and a validation follows it."""
    batches, interval = trainer.fit_loop.epoch_loop.batch_progress, getattr(trainer, "val_check_batch", None)
    if not (interval and trainer.enable_validation and batches.total.completed < batches.total.processed):
        return False
    if (every := trainer.check_val_every_n_epoch) and (trainer.current_epoch + 1) % every:
        return False
    count = (batches.current if every else batches.total).ready
    return bool(trainer.is_last_batch if interval == float("inf") else count % interval == 0)


def _schedulers_next(trainer: Any) -> list[int]:
    """Those that follow a metric and step after this epoch, if a resume from here will start the next one."""
    epochs, batches = trainer.fit_loop.epoch_progress.total, trainer.fit_loop.epoch_loop.batch_progress.total
    is_batch_ending = batches.completed < batches.processed and not _is_validation_next(trainer)
    is_ending = trainer.is_last_batch and (epochs.completed < epochs.processed or is_batch_ending)
    if not (is_ending and trainer.lightning_module.automatic_optimization):
        return []
    return [
        index
        for index, each in enumerate(trainer.lr_scheduler_configs)
        if each.reduce_on_plateau
        and each.interval == "epoch"
        and (trainer.current_epoch + 1) % each.frequency == 0
    ]


def _reopen_validation(loop: Any) -> None:
    """Lightning runs a validation again if it seems to have stopped in its first batch."""
    progress = loop.batch_progress
    progress.reset_on_run()
    progress.total.processed -= 1
    progress.total.completed -= 1
    loop.update_restart_stage()
    progress.total.processed += 1
    progress.total.completed += 1


def _loaders(loop: Any) -> Sequence[Any]:
    combined = loop._combined_loader  # `train_dataloader` may nest them in any way.
    return [] if combined is None else combined.flattened


def _is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _start_loaders(trainer: Any) -> None:
    for loader in _loaders(trainer.fit_loop):
        batches = getattr(loader, "batch_sampler", None)
        for sampler in (getattr(loader, "sampler", None), getattr(batches, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(trainer.fit_loop.epoch_progress.current.processed)  # type: ignore[union-attr]
    iter(trainer.fit_loop._data_fetcher)


def _generators(loaders: Sequence[Any]) -> list[Any]:
    owners = (each for loader in loaders for each in (loader, getattr(loader, "sampler", None)))
    found = (getattr(each, "generator", None) for each in owners)
    return [each for each in found if isinstance(each, torch.Generator)]


def _random_state(loaders: Sequence[Any]) -> dict[str, Any]:
    """Only of tensors and plain values, so that `torch.load` takes it with `weights_only`."""
    version, words, gauss = random.getstate()
    numpy = json.dumps(np.random.get_state(legacy=False), default=np.ndarray.tolist)
    return {
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": torch.frombuffer(bytearray(numpy.encode()), dtype=torch.uint8),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "loaders": [each.get_state() for each in _generators(loaders)],
    }


def _set_random_state(state: dict[str, Any], loaders: Sequence[Any]) -> None:
    if not state:  # It was saved before any training.
        return
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(json.loads(state["numpy"].numpy().tobytes()))
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
    for generator, own in zip(_generators(loaders), state["loaders"], strict=False):
        generator.set_state(own)
