"""Checkpoints for PyTorch Lightning, as `lightning` or `pytorch_lightning`. Importing this imports them.

Lightning's `ModelCheckpoint` still chooses what to save, its name, and what to remove. The plug-in stores
each checkpoint. It never sees the `Trainer`, so a callback does the rest: resuming, and preemption.
"""

import contextlib
import importlib
import importlib.util
import io
import itertools
import os
import pickle
import time
from collections.abc import Mapping
from typing import Any

import torch

from warmfs import api
from warmfs.checkpoint.named import NamedCheckpoints, wait_for_all
from warmfs.checkpoint.preemption import Sigterm, is_main_thread
from warmfs.checkpoint.ranks import current_ranks
from warmfs.checkpoint.replay import Replay, is_validation_next
from warmfs.urls import LOCAL_SCHEMES, plain_scheme, split_scheme, to_url

# The two have the same classes, and each checks for its own. With neither, the first gives the error.
_NAMES = ("lightning.pytorch", "pytorch_lightning")
_INSTALLED = [name for name in _NAMES if importlib.util.find_spec(name.partition(".")[0])]
_PACKAGES = [importlib.import_module(name) for name in _INSTALLED or _NAMES]
_PLUGINS: Any = tuple(each.plugins.TorchCheckpointIO for each in _PACKAGES)
_CALLBACKS: Any = tuple(each.Callback for each in _PACKAGES)
_MODEL_CHECKPOINTS = tuple(each.callbacks.ModelCheckpoint for each in _PACKAGES)

# These strategies bypass plug-ins.
_SHARDED = {"DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy", "XLAStrategy"}
_RESUMABLE = "lightning_resumable_ns"  # In the metadata of a whole training state: when it was saved.
_REPLAY = "warmfs_replay"
_PICKLED = "warmfs_pickled"
_HYPERPARAMETERS = (
    "hyper_parameters",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_type",
)
_PREEMPTED = "preempted.ckpt"


class WarmCheckpointIO(*_PLUGINS):  # type: ignore[misc]
    """A `CheckpointIO` plug-in for `Trainer` and `Fabric`, which saves in the background.

    Each checkpoint's path becomes a folder with one step, which `CheckpointManager` and the command can read.
    Ordinary `.ckpt` files still load. Training pauses while the tensors are copied, and up to three saves of
    one step each keep a copy. A checkpoint is removed only after the save before that has been committed. A
    failure is raised by a later save, or at the end of `fit`.

    Nothing is pickled except hyperparameters that are not plain data, such as a class. As in an ordinary
    file, loading those takes `weights_only=False` or PyTorch's safe globals. A resume does without them.

    `WarmCallback` installs this plug-in. On its own, the plug-in saves wherever `ModelCheckpoint` says, and
    resumes only as Lightning does, without the random state.

    Args:
        single_writer: As for `CheckpointManager`.
        **options: The options of `warmfs.filesystem`.
    """

    def __init__(self, *, single_writer: bool = False, **options: Any) -> None:
        self._named = NamedCheckpoints(options, single_writer)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if not self._takes(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        if storage_options is not None:
            raise TypeError("Give storage_options to WarmCheckpointIO itself, as keyword arguments")
        is_trainers = "pytorch-lightning_version" in checkpoint
        metadata = {_RESUMABLE: str(time.time_ns())} if "optimizer_states" in checkpoint else {}
        step, state = (checkpoint["global_step"], _packed(checkpoint)) if is_trainers else (0, checkpoint)
        self._named.save(path, step, state, metadata)
        if not is_trainers and torch.distributed.is_available() and torch.distributed.is_initialized():
            self._named.close()  # Fabric's other ranks may load it at once.

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        wait_for_all()
        if split_scheme(path)[0] not in ("", *api.schemes()):
            return super().load_checkpoint(path, map_location or "cpu", weights_only)
        if self._named.is_file(path):
            client, place, _ = self._named.locate(path)
            with client.open(place.name) as file:
                return torch.load(file, map_location or "cpu", weights_only=weights_only)
        return _unpacked(self._named.restore(path, device=map_location), weights_only)

    def remove_checkpoint(self, path: Any) -> None:
        if self._takes(path):
            self._named.remove(path)
        else:
            super().remove_checkpoint(path)

    def teardown(self) -> None:
        self._named.close()

    def latest(self, folder: Any) -> str | None:
        """Return the `ckpt_path` to resume from, or None if the folder has no checkpoint.

        That is the whole training state with the highest step, or else the newest ordinary `.ckpt` file.
        """
        wait_for_all()
        steps, files = self._named.survey(to_url(folder)[0].rstrip("/"))
        for _, paths in itertools.groupby(sorted(steps, key=steps.__getitem__, reverse=True), steps.get):
            times = {path: self._named.manager(path).metadata().get(_RESUMABLE) for path in paths}
            if whole := [(int(saved_at), path) for path, saved_at in times.items() if saved_at]:
                return max(whole)[1]
        return files[-1] if files else None

    def _takes(self, path: Any) -> bool:
        return True


class _RunIO(WarmCheckpointIO):
    """What the user saves outside the run is an ordinary file, as it was without the callback."""

    def __init__(self, folder: str, single_writer: bool) -> None:
        super().__init__(single_writer=single_writer)
        self.folder = folder

    def take_over(self) -> str | None:
        """Clear what a killed job has left, and return what to resume from."""
        wait_for_all()
        self._named.remove_unfinished(self.folder)
        return self.latest(self.folder)

    def _takes(self, path: Any) -> bool:
        with contextlib.suppress(ValueError):  # A scheme that warmfs lacks.
            return f"{_for_lightning(path)}/".startswith(f"{self.folder}/")
        return False


class WarmCallback(*_CALLBACKS):  # type: ignore[misc]
    """Keeps a `Trainer`'s checkpoints at `url`, through `WarmCheckpointIO`, and resumes from the latest.

    Each `ModelCheckpoint` saves to `url`. One whose `dirpath` lies elsewhere gets the subfolder with the last
    name of that path, and `save_last="link"` becomes a copy. `trainer.save_checkpoint` to any other place
    writes an ordinary file. FSDP, DeepSpeed, XLA and model-parallel strategies are refused.

    A resume also restores each rank's random state and its place in the epoch. For that, a loader without a
    `state_dict` loads the epoch's earlier batches again and drops them, unless it has no length.

    Args:
        url: The run's folder, as a URL, a local path or a `UPath`. `ModelCheckpoint` opens it by its URL
            alone, so options must come from the environment or from fsspec's configuration.
        resume: If `fit` has no `ckpt_path`, resume from the checkpoint with the highest step.
        save_on_preemption: After SIGTERM, save `preempted.ckpt` at the end of the step and exit with status
            143, as `CheckpointManager.save_on_preemption` does. This replaces Lightning's own handler, and
            works only on the main thread. If a validation is due, it saves, goes on to the end of the next
            step, and saves again.
        single_writer: As for `CheckpointManager`.
    """

    def __init__(
        self, url: Any, *, resume: bool = True, save_on_preemption: bool = True, single_writer: bool = False
    ) -> None:
        if options := to_url(url)[1]:
            raise ValueError(
                f"Lightning would open this UPath without its options ({', '.join(options)}); set them in "
                "the environment or in fsspec's configuration"
            )
        self._io = _RunIO(_for_lightning(url), single_writer)
        self._resumes, self._saves_on_preemption = resume, save_on_preemption
        self._replay = Replay()
        self._sigterm: Sigterm | None = None
        self._failure: Exception | None = None  # To load the latest, which a `ckpt_path` makes harmless.
        self._last_step = 0
        self._has_waited = False  # For a validation, after SIGTERM.

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if sharded := _SHARDED & {each.__name__ for each in type(trainer.strategy).__mro__}:
            advice = "save through CheckpointManager.dcp_writer, or give ModelCheckpoint a warms3:// URL"
            raise NotImplementedError(f"{min(sharded)} bypasses checkpoint plug-ins; {advice}")
        trainer.strategy.checkpoint_io = self._io
        for each in trainer.callbacks:
            if isinstance(each, _MODEL_CHECKPOINTS):
                self._redirect(each)
        if stage != "fit" or trainer.fast_dev_run:
            return
        self._replay, self._has_waited = Replay(), False
        if self._resumes and trainer.global_step == 0:
            self._resume(trainer)
        if self._saves_on_preemption and is_main_thread():
            self._sigterm = Sigterm()  # Before the loaders start their workers.

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        failure, self._failure = self._failure, None
        if failure and not trainer.ckpt_path:
            raise failure
        self._replay.before_loaders()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # A preempted step is saved only after every ModelCheckpoint has had its turn.
        trainer.callbacks = sorted(trainer.callbacks, key=lambda each: each is self)
        self._last_step = trainer.global_step
        if trainer.accumulate_grad_batches > 1:  # They would save this step again, with half an accumulation.
            for each in trainer.checkpoint_callbacks:
                each._last_global_step_saved = trainer.global_step
        if self._sigterm:  # Lightning's handler runs a collective on its own rank, and exits unsaved.
            self._sigterm.listen()
        self._replay.resume(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._replay.start_epoch(trainer)

    def on_train_batch_start(self, trainer: Any, module: Any, *batch: Any) -> None:
        self._replay.start_batch()

    def on_train_batch_end(self, trainer: Any, module: Any, *batch: Any) -> None:
        has_stepped, self._last_step = trainer.global_step != self._last_step, trainer.global_step
        if not (has_stepped and self._sigterm and self._sigterm.has_come()):
            return
        path = f"{self._io.folder}/{_PREEMPTED}"

        def save() -> None:
            with contextlib.suppress(Exception):  # It has been logged, and this save makes up for it.
                self._io.teardown()
            trainer.save_checkpoint(path, weights_only=False)
            self._io.teardown()

        # A resume from here would skip the validation. So do that and one more step, if there is time.
        if is_validation_next(trainer) and not self._has_waited:
            self._has_waited = True
            trainer.save_checkpoint(path, weights_only=False)
        else:
            self._sigterm.exit_after(save)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[_REPLAY] = current_ranks().gather(self._replay.record(trainer))

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        records = checkpoint.get(_REPLAY, ())
        if trainer.state.fn == "fit" and len(records) == trainer.world_size:
            self._replay = Replay(records[trainer.global_rank])

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        wait_for_all()
        self.teardown(trainer, module, "")

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        sigterm, self._sigterm = self._sigterm, None
        if sigterm:
            sigterm.close()

    def _resume(self, trainer: Any) -> None:
        """Nothing public resumes from a hook. Lightning loads any `ckpt_path` next, which then wins."""
        ranks, latest = current_ranks(), None
        try:
            latest = None if ranks.rank else self._io.take_over()
        except OSError as error:
            self._failure = error
        latest, self._failure = ranks.gather((latest, self._failure))[0]
        if latest:
            try:
                trainer._checkpoint_connector.resume_start(latest)
            except Exception as error:
                self._failure = error

    def _redirect(self, saver: Any) -> None:
        if saver.dirpath is None:
            saver.dirpath = self._io.folder
        elif self._io._takes(saver.dirpath):
            saver.dirpath = _for_lightning(saver.dirpath)
        else:
            saver.dirpath = f"{self._io.folder}/{str(saver.dirpath).rstrip('/').rpartition('/')[2]}"
        if saver.save_last == "link":
            saver.save_last = True


def open_checkpoint(path: Any, *, weights_only: bool = True, **options: Any) -> io.BytesIO:
    """Return a checkpoint as an ordinary `.ckpt` file in memory, for `load_from_checkpoint` or to write out.

    Args:
        path: The checkpoint, such as a `best_model_path`.
        weights_only: As for `torch.load`. Pass false only for a checkpoint that you trust.
        **options: The options of `warmfs.filesystem`.
    """
    torch.save(
        WarmCheckpointIO(**options).load_checkpoint(path, weights_only=weights_only), file := io.BytesIO()
    )
    file.seek(0)
    return file


def _packed(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """`load_from_checkpoint` passes hyperparameters to a constructor, so they must keep their classes."""
    odd = {key: checkpoint[key] for key in _HYPERPARAMETERS if not _is_plain(checkpoint.get(key))}
    if not odd:
        return checkpoint
    torch.save(odd, file := io.BytesIO())
    packed = {key: value for key, value in checkpoint.items() if key not in odd}
    for key in (key for key in odd if isinstance(odd[key], Mapping)):
        packed[key] = dict(item for item in odd[key].items() if _is_plain(item))
    return packed | {_PICKLED: file.getvalue()}


def _unpacked(checkpoint: Any, weights_only: bool | None) -> Any:
    if isinstance(checkpoint, dict) and (data := checkpoint.pop(_PICKLED, None)):
        try:
            checkpoint |= torch.load(io.BytesIO(data), "cpu", weights_only=weights_only is not False)
        except pickle.UnpicklingError:
            if weights_only is not None:
                raise
    return checkpoint


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, str)


def _for_lightning(place: Any) -> str:
    """One spelling of a place, which fsspec leads to warmfs or to the local disk."""
    _, found, url = api.locate(place)
    if url.startswith("warm::"):
        return url.rstrip("/")
    scheme, rest = split_scheme(url)
    if scheme in ("", *LOCAL_SCHEMES):
        return os.path.realpath(found.name)
    return f"warm{plain_scheme(scheme)}://{rest}".rstrip("/")
