"""Checkpoints for the `Trainer` of Hugging Face transformers. Importing this module imports that library.

`Trainer` writes each checkpoint to a local folder, and resumes only from one. The callback stores that
folder as a step, in the background, and writes it out again on the machine that resumes. So all that
`Trainer` restores from a folder of its own, it restores from a step.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import TrainerCallback

from warmfs.checkpoint.errors import brief
from warmfs.checkpoint.manager import CheckpointManager
from warmfs.checkpoint.preemption import Sigterm, is_main_thread
from warmfs.checkpoint.ranks import current_ranks
from warmfs.checkpoint.safetensors.weights import DOCUMENTS
from warmfs.errors import logger

_STATE = "trainer_state.json"
_PARTS = {"optimizer.pt": "optimizer", "scheduler.pt": "scheduler", "scaler.pt": "scaler"}
_ARGUMENTS = "training_args.bin"  # A pickle that may hold a token, and that no resume reads.
_MARK = ".warmfs"  # In a local folder that the run has too, and that may therefore be deleted.
_IS_BEST = "is_best"  # Of the steps that have 1, retention keeps the newest.
_SCHEME = re.compile(r"[a-z][a-z0-9+.:-]+:|warm::.*", re.IGNORECASE)


def train(trainer: Any, url: Any, **options: Any) -> Any:
    """Do `trainer.train()`, resuming from the latest step at `url` and saving there.

    This adds a `WarmCallback` with these `options` for the length of the call, in place of any other.
    """
    trainer.pop_callback(WarmCallback)
    callback = WarmCallback(url, **options)
    trainer.add_callback(callback)
    try:
        callback.on_init_end(trainer.args, trainer.state, trainer.control, model=trainer.model)
        return trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
    finally:
        trainer.remove_callback(callback)
        callback.close()


class WarmCallback(TrainerCallback):  # type: ignore[misc]
    """Stores each checkpoint of a `Trainer` as a step of a run, and fetches the latest one at the start.

    When the `Trainer` is made, the latest step is written to `output_dir`, and `args.resume_from_checkpoint`
    is set to its folder. Pass that to `trainer.train`, or let `train` do it all.

    `Trainer`'s own arguments say when to save and what to keep. Training pauses while `Trainer` writes to
    `output_dir` and the tensors are copied, but not for the upload. Only the latest checkpoint and the best
    stay in `output_dir`. Until training ends, the run may hold the best step beyond `save_total_limit`.

    A step has the keys `model`, `optimizer`, `scheduler` and `scaler`, and the other `files` as bytes. Its
    metrics are those that were logged at that step. DeepSpeed, FSDP, tensor parallelism, XLA and
    hyperparameter searches are refused, and so is a URL as `output_dir`.

    Args:
        url: The run's folder, as a URL, a local path or a `UPath`.
        save_on_preemption: After SIGTERM, save at the end of the step and exit with status 143, as
            `CheckpointManager.save_on_preemption` does. This works only on the main thread.
        **options: The options of `CheckpointManager`. `keep_last` replaces `save_total_limit`.
    """

    def __init__(self, url: Any, *, save_on_preemption: bool = True, **options: Any) -> None:
        if "keep_best" in options:
            raise ValueError("Leave keep_best out: the best step by metric_for_best_model is always kept")
        self._url, self._options = url, options
        self._manager = CheckpointManager(url, **options)
        self._saves_on_preemption = save_on_preemption
        self._sigterm: Sigterm | None = None
        self._is_preempted = False
        self._exits_at_save = False
        self._has_fetched = False  # It has not, if it was added to a `Trainer` that was made already.

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **others: Any) -> None:
        _refuse_url(args.output_dir)
        _refuse_shards(args, model)
        ranks = current_ranks()
        found = None if ranks.rank else (self._manager.latest_step(), secrets.token_hex())
        step, mark = ranks.gather(found)[0]
        if step is None:
            return
        folder = _folder(args, step)
        # Ranks may share a disk with all the others, with those of their machine, or with none.
        for is_turn in (args.process_index == 0, args.local_process_index == 0, True):
            if is_turn and not ((folder / _MARK).exists() and (folder / _MARK).read_text() == mark):
                self._fetch(args, step, mark)
            ranks.any(False)
        args.resume_from_checkpoint, self._has_fetched = str(folder), True

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **others: Any) -> None:
        self.close()
        _refuse_url(args.output_dir)  # A callback that was added late has had no `on_init_end`.
        _refuse_shards(args, model)
        if state.is_hyper_param_search:
            raise ValueError("The trials of a hyperparameter search cannot share one run's checkpoints")
        ranks = current_ranks()
        latest = ranks.gather(None if ranks.rank else self._manager.latest_step())[0]
        if latest is not None and latest > state.global_step:
            advice = "warmfs.checkpoint.huggingface.train(trainer, url)"
            if self._has_fetched:
                advice = "trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)"
            raise ValueError(
                f"Training starts at step {state.global_step}, but {self._manager!r} has step {latest}. "
                f"Resume with {advice}, or give a new run a folder of its own"
            )
        options: dict[str, Any] = {"keep_last": max(args.save_total_limit or 0, 0) or None, **self._options}
        if options["keep_last"] or options.get("keep_every"):
            options |= {"keep_best": 1, "best_metric": _IS_BEST, "best_mode": "max"}
        self._manager = CheckpointManager(self._url, **options)
        self._is_preempted = self._exits_at_save = False
        if self._saves_on_preemption and is_main_thread():
            self._sigterm = Sigterm()

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._is_preempted:  # With save_strategy="best", the last evaluation has cancelled the save.
            self._exits_at_save, control.should_save, control.should_evaluate = True, True, False
        elif self._sigterm and self._sigterm.has_come():
            self._is_preempted = True
            if state.epoch != int(state.epoch):  # A resume would skip what is due at the end of an epoch.
                self._exits_at_save = control.should_save = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._is_preempted:
            self._exits_at_save = control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        ranks, folder = current_ranks(), _folder(args, state.global_step)
        # Each rank has written its random state to its own machine.
        own = folder.glob(f"rng_state_{args.process_index}.pth")
        gathered = ranks.gather({path.name: path.read_bytes() for path in own})
        is_last = self._exits_at_save

        def save() -> None:
            if ranks.rank == 0:
                tree = _read_folder(folder, {name: data for each in gathered for name, data in each.items()})
                files = tree["files"]
                configs = {name: files[name].decode() for name in DOCUMENTS if name in files}
                if is_last:
                    with contextlib.suppress(Exception):  # It has been logged, and this save makes up for it.
                        self._manager.wait()
                details: dict[str, Any] = {"metadata": configs, "wait": is_last, "overwrite": True}
                self._manager.save(state.global_step, tree, _metrics(state), **details)
            if args.local_process_index == 0:
                _delete_older(folder, _best_step(state.best_model_checkpoint))

        if self._sigterm and is_last:
            self._sigterm.exit_after(save)
        save()

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        try:
            self._manager.wait()
            limit = 0 if self._options.keys() & {"keep_last", "keep_every"} else args.save_total_limit or 0
            if state.is_world_process_zero and limit > 0:
                best, steps = _best_step(state.best_model_checkpoint), self._manager.steps()
                for step in [each for each in steps[:-1] if each != best][: max(len(steps) - limit, 0)]:
                    self._manager.delete(step, missing_ok=True)
        finally:
            self.close()

    def close(self) -> None:
        """Wait for the background save, and give SIGTERM back. The end of training does this."""
        sigterm, self._sigterm = self._sigterm, None
        try:
            self._manager.close()
        finally:
            if sigterm:
                sigterm.close()

    def _fetch(self, args: Any, step: int, mark: str) -> None:
        logger.info("Fetching step %d of %r to resume from it", step, self._manager)
        tree = self._manager.restore(step)
        if not isinstance(tree, dict) or _STATE not in tree.get("files", {}):
            raise ValueError(f"Step {step} of {self._manager!r} was not saved from a Trainer")
        state = json.loads(tree["files"][_STATE])
        best = _best_step(state.get("best_model_checkpoint"))
        if best is not None:
            state["best_model_checkpoint"] = str(_folder(args, best))
            tree["files"][_STATE] = json.dumps(state, indent=2).encode()
        _write_folder(_folder(args, step), tree, mark)
        del tree
        if best not in (None, step) and best in self._manager.steps():
            weights = self._manager.restore(best, only=["model", "model_files", "files"])
            del weights["files"][_STATE]  # So nobody resumes from it, without an optimizer.
            _write_folder(_folder(args, best), weights, mark)


def _refuse_url(output_dir: Any) -> None:
    """However the text has been normalised, a folder in it ends with the scheme's colon."""
    path = Path(str(output_dir))
    if bogus := [each for each in (path, *path.parents) if _SCHEME.fullmatch(each.name)]:
        with contextlib.suppress(OSError):  # What is not empty stays.
            for each in (path, *path.parents):
                if each.is_relative_to(bogus[-1]) and each.exists():
                    each.rmdir()
        raise ValueError(
            f"output_dir is the URL {str(output_dir)!r}, but Trainer would write to a local folder of that "
            "name. Give output_dir a local folder, and give the URL to warmfs alone"
        )


def _refuse_shards(args: Any, model: Any) -> None:
    """Each rank would write files of its own, which rank 0 may not see."""
    launched_with = (
        os.environ.get(f"ACCELERATE_USE_{each}", "") for each in ("FSDP", "DEEPSPEED", "MEGATRON_LM")
    )
    is_sharded = args.deepspeed or args.fsdp or "true" in map(str.lower, launched_with)
    if (
        is_sharded
        or args.device.type == "xla"
        or any(hasattr(each, "device_mesh") for each in model.parameters())
    ):
        raise NotImplementedError(
            "warmfs stores a Trainer's checkpoints only if each rank has the whole model, and so not with "
            "DeepSpeed, FSDP, tensor parallelism or XLA. Use CheckpointManager.dcp_writer for those"
        )


def _folder(args: Any, step: int) -> Path:
    return Path(args.output_dir, f"checkpoint-{step}")


def _best_step(folder: str | None) -> int | None:
    match = re.search(r"checkpoint-([0-9]+)$", folder or "")
    return int(match[1]) if match else None


def _metrics(state: Any) -> dict[str, float]:
    logs = (log for log in state.log_history if log.get("step") == state.global_step)
    logged = {name: value for log in logs for name, value in log.items() if isinstance(value, int | float)}
    logged.pop("step", None)
    return logged | {_IS_BEST: float(_best_step(state.best_model_checkpoint) == state.global_step)}


def _read_folder(folder: Path, files: dict[str, bytes]) -> dict[str, Any]:
    """The tensors are mapped into memory, and not read."""
    tree: dict[str, Any] = {"model": {}, "model_files": {}, "files": files}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if name in _PARTS:
            tree[_PARTS[name]] = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        elif re.fullmatch(r"(adapter_)?model(-[0-9]+-of-[0-9]+)?\.safetensors", name):
            weights = safetensors.torch.load_file(path)
            tree["model"] |= weights
            tree["model_files"][name] = list(weights)
        elif path.is_file() and name not in (_ARGUMENTS, _MARK, *files):
            files[name] = path.read_bytes()
    if _STATE not in files:
        raise FileNotFoundError(f"Trainer has left no {_STATE} in {str(folder)!r}")
    return tree


def _write_folder(folder: Path, tree: dict[str, Any], mark: str) -> None:
    """Each file appears whole, since another machine may be writing the same ones to a shared disk."""
    names = [*tree["model_files"], *tree["files"]]
    for name in names:
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise ValueError(f"The checkpoint has a file named {brief(name)}, which leads out of its folder")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_MARK, dir=folder.parent) as scratch:
        part = Path(scratch, "part")

        def publish(name: str) -> None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            part.replace(folder / name)

        for name, keys in tree["model_files"].items():
            safetensors.torch.save_file({key: tree["model"][key] for key in keys}, part, {"format": "pt"})
            publish(name)
        for name, key in _PARTS.items():
            if key in tree:
                torch.save(tree[key], part)
                publish(name)
        for name, data in {**tree["files"], _MARK: mark.encode()}.items():
            part.write_bytes(data)
            publish(name)


def _delete_older(latest: Path, best: int | None) -> None:
    if latest.exists():
        (latest / _MARK).touch()
    for mark in latest.parent.glob(f"checkpoint-*/{_MARK}"):
        if mark.parent != latest and _best_step(mark.parent.name) != best:
            shutil.rmtree(mark.parent, ignore_errors=True)
