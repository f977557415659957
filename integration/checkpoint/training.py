"""The training programs that the tests kill and resume. Their libraries are slow to import, so this does it
once and forks a process for each rank.

Each line of input is a folder with a job. Each rank works in that folder, and leaves its notes there. A line
of exit codes says that all have ended.
"""

import copy
import gc
import importlib
import json
import os
import random
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import lightning.pytorch
import numpy as np
import pytorch_lightning  # noqa: F401
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import warmfs
from tools.isolation import isolate
from warmfs.checkpoint import CheckpointManager, huggingface
from warmfs.checkpoint.lightning import WarmCallback, WarmCheckpointIO, open_checkpoint, saves

PATIENCE_SECONDS = 60  # After which a rank has hung.
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def language_model():
    """It has dropout, and tied weights."""
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))


class Rank:
    """`fate` is a step and a signal's name. SIGKILL takes every rank, and SIGTERM only the last."""

    def __init__(self, rank, count, url, fate=None):
        self.rank, self.count, self.url, self.fate = rank, count, url, fate

    def note(self, key, value):
        with open(f"{self.rank}.notes", "a") as file:
            print(json.dumps([key, value]), file=file)

    def meet_fate(self, step, settle=lambda: None):
        """`settle` waits for the background save, so that the step to resume from is certain."""
        if not self.fate or step != self.fate[0]:
            return
        name, self.fate = self.fate[1], None
        if name == "SIGKILL":
            settle()
            if self.count > 1:
                dist.barrier()
        if name.startswith("SIGKILL"):
            os.kill(os.getpid(), signal.SIGKILL)
        elif name == "group":  # From another process, as a launcher sends it.
            if not (pid := os.fork()):
                group = os.getpgrp()
                os.setsid()
                os.killpg(group, signal.SIGTERM)
                os._exit(0)
            os.waitpid(pid, 0)
        elif self.rank == self.count - 1:
            signal.raise_signal(signal.SIGTERM)

    def loop(
        self,
        workers=0,
        is_sharded=False,
        every=100,
        own_folders=False,
        early=False,
        accumulation=1,
    ):
        url = f"{self.url}/{self.rank}" if own_folders else self.url
        manager, weights, future = CheckpointManager(url), torch.zeros(4), None
        if is_sharded:
            weights = distribute_tensor(weights, init_device_mesh("cpu", (self.count,)), [Shard(0)])
        state = {"weights": weights}
        loader = DataLoader(range(1, 21), num_workers=workers, prefetch_factor=1 if workers else None)
        batches = iter(loader) if early else loader
        with manager.save_on_preemption(dcp=is_sharded) as preemption:
            for batch in batches:
                self.meet_fate(step := int(batch))
                weights += 1
                if is_sharded and step % every == 0:
                    future = dcp.async_save(state, storage_writer=manager.dcp_writer(step))
                elif step % every == 0 and self.rank == 0:
                    manager.save(step, state, wait=False)
                if step % accumulation == 0:
                    preemption.end_step(step, state, pending=future)

    def lightning(
        self,
        package="lightning.pytorch",
        savers=(),
        loader=(),
        epochs=3,
        fit=(),
        alone=False,
        loads_best=False,
        plateau=None,
        options=(),
        **how,
    ):
        """An epoch has four batches."""
        pl, me = sys.modules[package], self
        pl.seed_everything(self.rank, verbose=False)
        savers = [pl.callbacks.ModelCheckpoint(**each) for each in savers]
        how |= {"plugins": [WarmCheckpointIO(**dict(options))]} if alone else {}
        # The strategies that spawn give each rank a copy.
        callbacks = list(savers)
        if self.url and not alone:
            callbacks.append(copy.deepcopy(WarmCallback(self.url, **dict(options))))
        validates = how.pop("validates", False)

        class Model(pl.LightningModule):
            def __init__(self, rate=0.05, kind=None, folder=None):
                super().__init__()
                self.save_hyperparameters()
                layers = torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
                self.net = torch.nn.Sequential(*layers)

            def training_step(self, batch, index):
                me.meet_fate(self.global_step + 1, saves.wait_for_all)
                loss = self.net(batch + random.random() + np.random.rand()).square().mean()
                me.note(self.current_epoch * 4 + index + 1, loss.item())
                self.log("steps", float(self.global_step))
                self.log("score", [3.0, 1.0, 2.0, 0.0, 5.0][self.current_epoch])
                return loss

            def validation_step(self, batch):
                self.log("check", 1000.0 * self.global_step + self.net(batch).mean())

            def configure_optimizers(self):
                optimizer = self.hparams.kind(self.parameters(), self.hparams.rate)
                if plateau:  # The metric only gets worse, so each of its steps but the first counts.
                    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
                    return [optimizer], [{"scheduler": scheduler, "monitor": "check", **plateau}]
                scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        data, loader = torch.arange(24.0 * self.count).view(-1, 3) / 24, dict(loader)
        if loader.pop("has_generator", False):
            loader["generator"] = torch.Generator().manual_seed(1)
        kind = StatefulDataLoader if loader.pop("is_stateful", False) else DataLoader
        strategy = pl.strategies.ModelParallelStrategy() if how.pop("is_sharded", False) else "ddp"
        how |= {"strategy": strategy, "devices": self.count} if self.count > 1 else {}
        trainer = pl.Trainer(max_epochs=epochs, callbacks=callbacks, logger=False, **QUIET, **how)
        model, checks = Model(0.04, torch.optim.Adam, Path("a")), DataLoader(data[:2]) if validates else None
        trainer.fit(model, kind(data, 2, shuffle=True, **loader), checks, **dict(fit))
        if self.url and loads_best:
            best = trainer.checkpoint_callback.best_model_path
            trainer.validate(model, DataLoader(data[:2]), ckpt_path="best", verbose=False)
            try:
                open_checkpoint(best, **dict(options))
            except ValueError as error:
                self.note("refusal", str(error))
            file = open_checkpoint(best, without=["kind"], **dict(options))
            loaded = Model.load_from_checkpoint(file, kind=torch.optim.Adam, weights_only=False)
            is_same = loaded.net[0].weight.equal(model.net[0].weight) and loaded.hparams == model.hparams
            self.note("best", [best.removeprefix(self.url), loaded.hparams.rate, is_same])
        trainer.save_checkpoint("final.ckpt")

    def plug_in_with_url(self):
        WarmCheckpointIO(self.url)

    def fabric(self):
        fabric, model = (
            lightning.Fabric(accelerator="cpu", plugins=[WarmCheckpointIO()]),
            torch.nn.Linear(2, 2),
        )
        for step in (2, 1):
            fabric.save(f"{self.url}/state.ckpt", {"model": model, "step": step})
        fabric.load(f"{self.url}/state.ckpt", state := {"model": torch.nn.Linear(2, 2), "step": 0})
        self.note("loaded", [state["step"], state["model"].weight.equal(model.weight)])

    def huggingface(self, way="train", output_dir="out", **how):
        """An epoch has four steps, of two batches each."""
        me = self

        class Watch(TrainerCallback, transformers.trainer_callback.ExportableState):
            steps_seen = 0

            def on_step_begin(self, args, state, control, **others):
                self.steps_seen += 1
                me.meet_fate(state.global_step + 1, settle)

            def on_log(self, args, state, control, logs, **others):
                if "loss" in logs:
                    me.note(state.global_step, [logs["loss"], logs["learning_rate"], self.steps_seen])

            def state(self):
                return {"args": {}, "attributes": {"steps_seen": self.steps_seen}}

        def settle():
            for each in trainer.callback_handler.callbacks:
                if isinstance(each, huggingface.WarmCallback):
                    each.close()

        def score(_):
            return {"score": -abs(trainer.state.global_step - 4)}

        torch.manual_seed(0)
        model = language_model()
        data = [{"input_ids": each, "labels": each} for each in torch.randint(16, (16 * self.count, 8))]
        defaults = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
        defaults |= {"logging_steps": 1, "save_steps": 3, "use_cpu": True, "disable_tqdm": True}
        defaults |= {"report_to": [], "restore_callback_states_from_checkpoint": True}
        args = TrainingArguments(output_dir.format(rank=self.rank), **defaults | how)
        callbacks = [Watch(), *([huggingface.WarmCallback(self.url)] if way not in ("train", "late") else [])]
        trainer = Trainer(model, args, None, data, data[:2], callbacks=callbacks, compute_metrics=score)
        torch.manual_seed(self.rank)
        if way == "late":
            trainer.add_callback(huggingface.WarmCallback(self.url))
        if way in ("train", "both") and self.url:
            huggingface.train(trainer, self.url)
        else:
            trainer.train(
                resume_from_checkpoint={"callback": args.resume_from_checkpoint, "True": True}.get(way)
            )
        self.note("weights", model.lm_head.weight.sum().item())


def run_rank(folder, rank, count, program, url, fate, variables, how):
    os.setsid()
    os.chdir(folder)
    signal.alarm(PATIENCE_SECONDS)
    os.environ.update(variables)
    if count > 1:
        places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        os.environ.update({name: str(each) for name, each in places.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # The group is made here instead.
        dist.init_process_group(
            "gloo", store=dist.FileStore("rendezvous", count), rank=rank, world_size=count
        )
    getattr(Rank(rank, count, url, fate), program)(**how)
    if count > 1:
        dist.monitored_barrier()


def fork_rank(folder, rank, job):
    if pid := os.fork():
        return pid
    status = 1
    try:
        output = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
        os.dup2(output, 1)
        os.dup2(output, 2)
        run_rank(folder, rank, **job)
        status = 0
    except SystemExit as error:
        status = error.code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def main():
    isolate()
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", HF_HUB_OFFLINE="1")
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    # Each of these is slow the first time. Lightning imports gcsfs to see whether a filesystem is one.
    importlib.import_module("gcsfs")
    with tempfile.TemporaryDirectory() as scratch:
        language_model().save_pretrained(scratch)
    torch.optim.AdamW([torch.zeros(1)])
    warmfs.filesystem("s3", endpoint_url="http://127.0.0.1:1")
    gc.freeze()  # Or each child's collections would copy all its pages.
    for line in sys.stdin:
        folder = Path(line.rstrip("\n"))
        job = json.loads((folder / "job").read_text())
        pids = [fork_rank(folder, rank, job) for rank in range(job["count"])]
        print(*(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids), flush=True)
    os._exit(0)  # Unloading the libraries takes seconds.


if __name__ == "__main__":
    main()
