"""The plug-in and the callback for Lightning.

Lightning's `ModelCheckpoint` still chooses what to save, its name, and what to remove. The plug-in stores
each checkpoint. It never sees the `Trainer`, so a callback does the rest: resuming, and preemption.
"""

import contextlib
import importlib
import importlib.util
import io
import itertools
import os
import time
from collections.abc import Collection
from typing import Any

import torch

from warmfs import api
from warmfs.checkpoint.lightning.replay import Replay
from warmfs.checkpoint.lightning.saves import NamedCheckpoints, wait_for_all
from warmfs.checkpoint.preemption import Sigterm, is_main_thread
from warmfs.checkpoint.ranks import current_ranks
from warmfs.checkpoint.state import codecs
from warmfs.checkpoint.state.encoder import Encoder
from warmfs.checkpoint.state.tree import children_of, is_namedtuple
from warmfs.errors import logger
from warmfs.urls import LOCAL_SCHEMES, plain_scheme, split_scheme, to_url

# The two have the same classes, and each checks for its own. With neither, the first gives the error.
_NAMES = ("lightning.pytorch", "pytorch_lightning")
_INSTALLED = [name for name in _NAMES if importlib.util.find_spec(name.partition(".")[0])]
_PACKAGES = [importlib.import_module(name) for name in _INSTALLED or _NAMES]
_PLUGINS: Any = tuple(each.plugins.TorchCheckpointIO for each in _PACKAGES)
_CALLBACKS: Any = tuple(each.Callback for each in _PACKAGES)
_MODEL_CHECKPOINTS = tuple(each.callbacks.ModelCheckpoint for each in _PACKAGES)

# These strategies bypass plug-ins, or need their own.
_SHARDED = {f"{each}Strategy" for each in ("DeepSpeed", "FSDP", "ModelParallel", "XLA", "SingleDeviceXLA")}
_RESUMABLE = "lightning_resumable_ns"  # In the metadata of a whole training state: when it was saved.
_REPLAY = "warmfs_replay"
_FOLDER = "warmfs_folder"  # Where the run was when this was saved.
_LEFT_OUT = "warmfs_left_out"  # The `repr` of each hyperparameter that is not stored.
_MAX_REPR_CHARACTERS = 100_000


class WarmCheckpointIO(*_PLUGINS):  # type: ignore[misc]
    """A `CheckpointIO` plug-in for `Trainer` and `Fabric`, which saves in the background.

    Each checkpoint's path becomes a folder with one step, which `CheckpointManager` and the command can read.
    Ordinary `.ckpt` files still load. Training pauses while the tensors are copied, and up to three saves of
    one step each keep a copy. A checkpoint is removed only after the save before that has been committed. A
    failure is raised by a later save, or at the end of `fit`.

    Nothing is pickled. A hyperparameter that would not come back as itself, such as a class, a function, a
    module or a dataclass that `register_type` was not given, is kept only as its `repr`. A resume does not
    need it, but `open_checkpoint` does. What hooks add may be any state that `CheckpointManager.save` takes.

    `WarmCallback` installs this plug-in. On its own, the plug-in saves wherever `ModelCheckpoint` says, and
    resumes only from a `ckpt_path`, without the random state. If training has begun anew in a folder that
    holds a run, the first save raises `FileExistsError`.

    Args:
        single_writer: As for `CheckpointManager`.
        **options: The options of `warmfs.filesystem`, for all but local paths. `ModelCheckpoint` does not see
            them when it looks into its folder, unless you give them to `WarmCallback` instead.
    """

    def __init__(self, *url: Any, single_writer: bool = False, **options: Any) -> None:
        if url:
            raise TypeError(
                "WarmCheckpointIO takes no URL, since Lightning lets no plug-in choose a folder or resume. "
                "Use Trainer(callbacks=[WarmCallback(url)]), which installs the plug-in and does both"
            )
        self._named = NamedCheckpoints(options, single_writer)
        self._may_be_restart = True  # Until it has saved, or has loaded a run.
        self._has_warned = False

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if not self._takes(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        if storage_options is not None:
            raise TypeError("Give storage_options to WarmCheckpointIO itself, as keyword arguments")
        is_trainers = "pytorch-lightning_version" in checkpoint
        metadata = {_RESUMABLE: str(time.time_ns())} if "optimizer_states" in checkpoint else {}
        step, state = (checkpoint["global_step"], _packed(checkpoint)) if is_trainers else (0, checkpoint)
        if is_trainers and self._may_be_restart:
            self._refuse_restart(checkpoint, path)
        if _LEFT_OUT in state and not self._has_warned:
            self._has_warned = True
            message = "Nothing is pickled, so only the repr of the hyperparameters %s is saved"
            logger.warning(f"{message}; a resume does not need them", list(state[_LEFT_OUT]))
        self._named.save(path, step, state, metadata)
        if not is_trainers and torch.distributed.is_available() and torch.distributed.is_initialized():
            self._named.close()  # Fabric's other ranks may load it at once.

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        wait_for_all()
        if split_scheme(to_url(path)[0])[0] not in ("", *api.schemes()):
            checkpoint = super().load_checkpoint(path, map_location or "cpu", weights_only)
        elif self._named.is_file(path):
            client, place, _ = self._named.locate(path)
            with client.open(place.name) as file:
                checkpoint = torch.load(file, map_location or "cpu", weights_only=weights_only)
        else:
            checkpoint = self._named.restore(path, device=map_location)
        if "optimizer_states" in checkpoint and checkpoint.get("global_step"):
            self._may_be_restart = False
        return checkpoint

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
        if steps and not files:
            logger.warning("No checkpoint in %r can be resumed, since they hold only weights", str(folder))
        return files[-1] if files else None

    def _refuse_restart(self, checkpoint: dict[str, Any], path: Any) -> None:
        """Only for a `ModelCheckpoint`, whose state names its folder."""
        for folder in {str(each["dirpath"]).rstrip("/") for each in _saver_states(checkpoint)}:
            if str(path).startswith(f"{folder}/") and (latest := self.latest(folder)):
                raise FileExistsError(
                    f"Training has begun anew, but {latest!r} is there. Resume with WarmCallback({folder!r}) "
                    "or with fit(ckpt_path=plugin.latest(folder)), or give a new run a folder of its own"
                )
        self._may_be_restart = False

    def _takes(self, path: Any) -> bool:
        return True


class _RunIO(WarmCheckpointIO):
    """What the user saves outside the run is an ordinary file, as it was without the callback."""

    def __init__(self, url: Any, single_writer: bool, options: dict[str, Any]) -> None:
        super().__init__()
        url, options = to_url(url, options)
        self._named = NamedCheckpoints(options, single_writer, url)
        self._may_be_restart = False  # The callback has looked, or was told not to.
        self.folder, self.options = self.spell(url), options
        self.preempted = f"{self.folder}/preempted.ckpt"
        self._preempted_step: int | None = None  # If the run has resumed from that.

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        super().save_checkpoint(checkpoint, path, storage_options)
        step = self._preempted_step
        is_later = step is not None and "optimizer_states" in checkpoint and checkpoint["global_step"] > step
        if is_later and self._takes(path):
            self._preempted_step = None
            if self.spell(path) != self.preempted:  # No `ModelCheckpoint` would ever remove it.
                self._named.remove(self.preempted)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        checkpoint = super().load_checkpoint(path, map_location, weights_only)
        self._preempted_step = checkpoint["global_step"] if path == self.preempted else None
        origin = checkpoint.get(_FOLDER) if self._takes(path) else None
        for state in _saver_states(checkpoint):
            if origin:  # The run may be a copy.
                state.update(_moved(state, origin, self.folder))
            # Its next save would remove this from the other run.
            if not (state.get("monitor") or self._takes(state["best_model_path"])):
                state["best_model_path"] = ""
        return checkpoint

    def spell(self, place: Any) -> str:
        """One spelling of a place, which fsspec leads to warmfs or to the local disk."""
        _, found, url = self._named.locate(place)
        if url.startswith("warm::"):
            return url.rstrip("/")
        scheme, rest = split_scheme(url)
        if scheme in ("", *LOCAL_SCHEMES):
            return os.path.realpath(found.name)
        return f"warm{plain_scheme(scheme)}://{rest}".rstrip("/")

    def take_over(self) -> str | None:
        """Clear what a killed job has left, and return what to resume from."""
        wait_for_all()
        self._named.remove_unfinished(self.folder)
        return self.latest(self.folder)

    def _takes(self, path: Any) -> bool:
        with contextlib.suppress(ValueError):  # A scheme that warmfs lacks.
            return f"{self.spell(path)}/".startswith(f"{self.folder}/")
        return False


class WarmCallback(*_CALLBACKS):  # type: ignore[misc]
    """Keeps a `Trainer`'s checkpoints at `url`, through `WarmCheckpointIO`, and resumes from the latest.

    Each `ModelCheckpoint` saves to `url`. One whose `dirpath` lies elsewhere gets the subfolder with the last
    name of that path, and `save_last="link"` becomes a copy. `trainer.save_checkpoint` to any other place
    writes an ordinary file. FSDP, DeepSpeed, XLA and model-parallel strategies are refused.

    A resume also restores each rank's random state, its latest metrics and its place in the epoch. For that,
    a loader without a `state_dict` loads the epoch's earlier batches again and drops them, unless it has no
    length. A validation that was due is run, and a `ReduceLROnPlateau` misses no step. As always in
    Lightning, a training metric that is averaged over the resumed epoch covers only its later batches.

    Args:
        url: The run's folder, as a URL, a local path or a `UPath`.
        resume: If `fit` has no `ckpt_path`, resume from the checkpoint with the highest step.
        save_on_preemption: After SIGTERM, save `preempted.ckpt` at the end of the step and exit with status
            143, as `CheckpointManager.save_on_preemption` does. This replaces Lightning's own handler, and
            works only on the main thread. With `ddp_spawn`, the signal must reach the ranks, since their
            parent does not pass it on. The resumed run removes that checkpoint once it has a later one.
        single_writer: As for `CheckpointManager`.
        **options: The options of `warmfs.filesystem`. With any, a `ModelCheckpoint` has its `dirpath` only
            after the `setup` hooks, and `open_checkpoint` needs the options too.
    """

    def __init__(
        self,
        url: Any,
        *,
        resume: bool = True,
        save_on_preemption: bool = True,
        single_writer: bool = False,
        **options: Any,
    ) -> None:
        self._io = _RunIO(url, single_writer, options)
        self._held_back: list[tuple[Any, str]] = []  # Each `ModelCheckpoint` that awaits its folder.
        self._resumes, self._saves_on_preemption = resume, save_on_preemption
        self._replay = Replay()
        self._sigterm: Sigterm | None = None
        self._failure: Exception | None = None  # To load the latest, which a `ckpt_path` makes harmless.
        self._last_step = 0

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if sharded := _SHARDED & {each.__name__ for each in type(trainer.strategy).__mro__}:
            advice = "save through CheckpointManager.dcp_writer, or give ModelCheckpoint a warms3:// URL"
            raise NotImplementedError(f"{min(sharded)} bypasses checkpoint plug-ins; {advice}")
        own = trainer.strategy.checkpoint_io
        if isinstance(own, WarmCheckpointIO) and own._named.options not in ({}, self._io.options):
            raise ValueError("WarmCallback replaces the plug-in, so give the plug-in's options to it instead")
        trainer.strategy.checkpoint_io = self._io
        for each in trainer.callbacks:
            if isinstance(each, _MODEL_CHECKPOINTS):
                self._redirect(each)
        if stage != "fit" or trainer.fast_dev_run:
            return
        self._replay = Replay()
        if self._resumes and trainer.global_step == 0:
            self._resume(trainer)
        if self._saves_on_preemption and is_main_thread():
            self._sigterm = Sigterm()  # Before the loaders start their workers.

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._give_folders()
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
                if not getattr(each, "every_n_epochs", 0):
                    each._last_global_step_saved = trainer.global_step
        if self._sigterm:  # Lightning's handler runs a collective on its own rank, and exits unsaved.
            self._sigterm.listen()
        self._replay.resume(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._replay.start_epoch(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._replay.end_epoch(trainer)

    def on_train_batch_start(self, trainer: Any, module: Any, *batch: Any) -> None:
        self._replay.start_batch()

    def on_train_batch_end(self, trainer: Any, module: Any, *batch: Any) -> None:
        has_stepped, self._last_step = trainer.global_step != self._last_step, trainer.global_step
        if not (has_stepped and self._sigterm and self._sigterm.has_come()):
            return

        def save() -> None:
            with contextlib.suppress(Exception):  # It has been logged, and this save makes up for it.
                self._io.teardown()
            trainer.save_checkpoint(self._io.preempted, weights_only=False)
            self._io.teardown()

        self._sigterm.exit_after(save)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[_REPLAY] = current_ranks().gather(self._replay.record(trainer))
        checkpoint[_FOLDER] = self._io.folder

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._give_folders()
        records = checkpoint.get(_REPLAY, ())
        if trainer.state.fn == "fit" and len(records) == trainer.world_size:
            self._replay = Replay(records[trainer.global_rank])
            self._replay.prepare(trainer, checkpoint)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        wait_for_all()
        self.teardown(trainer, module, "")

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._give_folders()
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
            saver.dirpath = self._io.spell(saver.dirpath)
        else:
            saver.dirpath = f"{self._io.folder}/{str(saver.dirpath).rstrip('/').rpartition('/')[2]}"
        if saver.save_last == "link":
            saver.save_last = True
        if self._io.options:  # Its own `setup` comes next, and would list the folder without them.
            self._held_back.append((saver, saver.dirpath))
            saver.dirpath = os.devnull

    def _give_folders(self) -> None:
        while self._held_back:
            saver, folder = self._held_back.pop()
            saver.dirpath, saver._fs = folder, api.filesystem_of(folder, self._io.options)


def open_checkpoint(path: Any, *, without: Collection[str] = (), **options: Any) -> io.BytesIO:
    """Return a checkpoint as an ordinary `.ckpt` file in memory, for `load_from_checkpoint` or to write out.

    Args:
        path: The checkpoint, such as a `best_model_path`.
        without: The hyperparameters that you will pass to `load_from_checkpoint` yourself. One that was kept
            only as its `repr` must be named here, since the model would silently take its default.
        **options: The options of `warmfs.filesystem`.
    """
    checkpoint = WarmCheckpointIO(**options).load_checkpoint(path, weights_only=True)
    left_out = checkpoint.get(_LEFT_OUT, {})
    if missing := left_out.keys() - ({without} if isinstance(without, str) else set(without)):
        shown = ", ".join(f"{name}={left_out[name][:200]}" for name in sorted(missing))
        raise ValueError(
            f"Nothing is pickled, so the checkpoint lacks the hyperparameters {shown!r}. Pass them to "
            f"load_from_checkpoint, and say so with open_checkpoint(path, without={sorted(left_out)})"
        )
    torch.save(checkpoint, file := io.BytesIO())
    file.seek(0)
    return file


def _saver_states(checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of its `ModelCheckpoint`s."""
    states = checkpoint.get("callbacks", {}).values()
    return [each for each in states if isinstance(each, dict) and {"dirpath", "best_model_path"} <= set(each)]


def _moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(each, old, new) for key, each in value.items()}
    is_inside = isinstance(value, str) and f"{value}/".startswith(f"{old}/")
    return new + value.removeprefix(old) if is_inside else value


def _packed(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """`load_from_checkpoint` passes hyperparameters to a constructor, so none may come back as another."""
    packed, left_out = dict(checkpoint), {}
    for owner in ("", "datamodule_"):
        if kind := packed.get(key := f"{owner}hparams_type"):  # OmegaConf's. Lightning takes a name too.
            packed[key] = getattr(kind, "__name__", kind)
        if given := packed.get(key := f"{owner}hyper_parameters"):
            packed[key] = {}
            for name in given:
                value = None
                with contextlib.suppress(Exception):  # A config may fail to resolve one.
                    Encoder().encode(value := given[name])
                    if _keeps_its_classes(value):
                        packed[key][name] = value
                        continue
                left_out[str(name)] = repr(value)[:_MAX_REPR_CHARACTERS]
    return packed | ({_LEFT_OUT: left_out} if left_out else {})


def _keeps_its_classes(value: Any) -> bool:
    """Of a value that can be saved."""
    if found := codecs.find(value):
        return bool(codecs.named(found[0], dict)) and _keeps_its_classes(found[1].split(value))
    children = (children_of(value) or {}).items()
    return not is_namedtuple(value) and all(_keeps_its_classes(each) for pair in children for each in pair)
