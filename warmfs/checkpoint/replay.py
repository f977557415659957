"""What a Lightning checkpoint lacks for a resumed run to equal an unbroken one: randomness, and data order.

Lightning stores no random state. On a resume it starts the loaders before it has told their samplers the
epoch, and it starts them from their first batch. So this starts them again, with the random state that they
first had, passes over the batches that are done, and then sets the random state of the checkpoint.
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
        with torch.random.fork_rng(devices=[]):
            # A resume skips that validation. At an epoch's end, its loaders do not even draw their seeds.
            if trainer.is_last_batch and is_validation_next(trainer):
                for loader in _loaders(trainer.fit_loop.epoch_loop.val_loop):
                    if getattr(loader, "generator", True) is None:
                        torch.empty((), dtype=torch.int64, device="cpu").random_()
            return {"now": _random_state(_loaders(trainer.fit_loop)), "at_epoch_start": self._at_epoch_start}

    def before_loaders(self) -> None:
        """The loaders of the first epoch start as soon as they are made, with no hook in between."""
        if not self._resumed:
            self._at_epoch_start = _random_state([]) | {"is_first": True}
        elif self._at_epoch_start.get("is_first"):
            _set_random_state(self._at_epoch_start, [])

    def resume(self, trainer: Any) -> None:
        if not self._resumed:
            return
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
        _set_random_state(self._resumed["now"], loaders)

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


def is_validation_next(trainer: Any) -> bool:
    """Whether a training batch is ending, and a validation follows it."""
    batches, interval = trainer.fit_loop.epoch_loop.batch_progress, getattr(trainer, "val_check_batch", None)
    if not (interval and trainer.enable_validation and batches.total.completed < batches.total.processed):
        return False
    if (every := trainer.check_val_every_n_epoch) and (trainer.current_epoch + 1) % every:
        return False
    count = (batches.current if every else batches.total).ready
    return bool(trainer.is_last_batch if interval == float("inf") else count % interval == 0)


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
