"""What the ranks of test_ranks.py run. PyTorch is slow to import, so this does it once and forks them.

Each line of input is a folder with a job. Each rank leaves its pid and its outcome there, and a line of
exit codes says that all have ended.
"""

import contextlib
import os
import pickle
import signal
import socket
import sys
import traceback
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import warmfs
from tools.isolation import isolate
from warmfs.checkpoint import CheckpointManager

PATIENCE_SECONDS = 90  # After which a rank has hung.
PLACES = {
    "0.weight": Shard(0),  # Uneven on two ranks and on three.
    "0.bias": Replicate(),
    "1.weight": Shard(1),
    "1.bias": Shard(0),  # One element, so the other ranks' chunks are empty.
}


def spread(tensor, place):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(tensor, mesh, [place], src_data_rank=None)


def whole(tensor, place):
    return tensor


def training_state(seed, put=spread):
    """The same values for any number of ranks, and other values for each seed."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 1))
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=0.01 * (seed + 1))
    for _ in range(seed + 1):
        model(torch.randn(4, 5)).square().sum().backward()
        optimizer.step()
    places, saved = list(PLACES.values()), optimizer.state_dict()
    for number, moments in saved["state"].items():
        moments.update({name: put(moments[name], places[number]) for name in ("exp_avg", "exp_avg_sq")})
    return {
        "model": {name: put(tensor, PLACES[name]) for name, tensor in model.state_dict().items()},
        "optimizer": saved,
        "half": put(torch.randn(3, 5, 4).bfloat16(), Shard(1)),
        "scale": put(torch.randn(()), Replicate()),
        "nothing": put(torch.empty(0, 3), Shard(0)),
        "rng": torch.get_rng_state(),
        "notes": {"seed": seed, "seen": {seed, "all"}},
    }


def plain(value):
    """With tensors gathered, in a form that == compares exactly and that needs no PyTorch to unpickle."""
    if isinstance(value, DTensor):
        value = value.full_tensor()
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.reshape(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list) else value


def failures_of(work):
    """By rank."""
    try:
        work()
    except dcp.CheckpointException as error:
        return {rank: failure for rank, (failure, _) in error.failures.items()}
    except ValueError as error:  # Without collectives, DCP passes it on as it is.
        return {0: error}
    return {}


class Rank:
    """A job is a list of calls to these methods. A state's seed is its step, unless one is given."""

    def __init__(self, url, options):
        self.url, self.options = url, options
        self.manager = CheckpointManager(url, **options)

    def expected(self, seed):
        return plain(training_state(seed, whole))

    def save(self, step, seed=None, extra=(), caches_plans=False, use_collectives=True, **order):
        state = training_state(step if seed is None else seed)
        state |= {name: spread(torch.arange(6), Shard(0)) for name in extra}
        how = {
            "storage_writer": self.manager.dcp_writer(step, **order),
            "planner": dcp.DefaultSavePlanner(enable_plan_caching=caches_plans),
            "use_collectives": use_collectives,
        }
        return failures_of(lambda: dcp.save(state, **how))

    def save_own_step(self, *steps):
        return self.save(steps[dist.get_rank()])

    def save_one_tensor(self, step):
        """It is replicated, so one rank has nothing to write."""
        dcp.save({"only": torch.arange(3)}, storage_writer=self.manager.dcp_writer(step))

    def save_clashing_names(self, step):
        """A whole tensor on one rank has the name that a chunk gets on the other."""
        state = {"w": spread(torch.arange(4), Shard(0))}
        if dist.get_rank() == 1:
            state["w@2+0"] = torch.ones(2)
        return failures_of(lambda: dcp.save(state, storage_writer=self.manager.dcp_writer(step)))

    def save_own_part(self, step):
        state, writer = {"w": spread(torch.arange(4), Shard(0))}, self.manager.dcp_writer(step)
        return failures_of(lambda: dcp.save(state, storage_writer=writer, no_dist=True))

    def save_in_background(self, step, kind):
        state = training_state(step)
        if kind == "process":
            self._store = _store_on_loopback()
        saving = dcp.async_save(
            state,
            storage_writer=self.manager.dcp_writer(step),
            process_group=dist.new_group(),
            async_checkpointer_type=AsyncCheckpointerType(kind),
        )
        for tensor in state["model"].values():
            tensor.zero_()
        dist.barrier()  # Training goes on, with collectives of its own.
        saving.result()

    def save_fine_tuned(self, step):
        """Returns the bytes that this rank uploaded."""
        torch.manual_seed(0)
        state = {
            "frozen": spread(torch.randn(1024, 1024), Shard(0)),
            "adapter": spread(torch.full((8, 8), step), Shard(1)),
        }
        fs = warmfs.filesystem("s3", **self.options)
        before = fs.stats().bytes_uploaded
        dcp.save(state, storage_writer=self.manager.dcp_writer(step))
        return fs.stats().bytes_uploaded - before

    def load(self, step=None):
        state = training_state(9)
        return failures_of(lambda: dcp.load(state, storage_reader=self.manager.dcp_reader(step))) or plain(
            state
        )

    def load_own_step(self, *steps):
        return self.load(steps[dist.get_rank()])

    def round_trip_rows(self, step):
        """One chunk of four blocks, loaded by rows. Returns whether it is equal, and the bytes fetched."""
        saved = torch.arange(4 * 2**20, dtype=torch.int32).view(2048, 2048)
        dcp.save({"rows": saved}, storage_writer=self.manager.dcp_writer(step))
        state, reader = {"rows": spread(torch.zeros_like(saved), Shard(0))}, self.manager.dcp_reader()
        fs = warmfs.filesystem("s3", **self.options)
        before = fs.stats().bytes_fetched
        dcp.load(state, storage_reader=reader)
        return torch.equal(state["rows"].full_tensor(), saved), fs.stats().bytes_fetched - before

    def restore(self, step=None):
        return plain(self.manager.restore(step))

    def round_trip_by_url(self, seed):
        fsspec.config.conf["warm+s3"] = self.options
        dcp.save(training_state(seed), checkpoint_id=f"warm+{self.url}")
        dcp.load(state := training_state(9), checkpoint_id=f"warm+{self.url}")
        return plain(state)


def _store_on_loopback():
    """For DCP's own processes to meet at. Left to itself, it would listen on every address."""
    store, port = None, [None]
    if dist.get_rank() == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        port = [listener.getsockname()[1]]
        store = dist.TCPStore("127.0.0.1", *port, is_master=True, master_listen_fd=listener.detach())
    dist.broadcast_object_list(port)
    os.environ.update(DCP_USE_PREFIX_STORE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(*port))
    return store


def run_rank(folder, rank, url, options, calls):
    signal.alarm(PATIENCE_SECONDS)
    (folder / f"{rank}.pid").write_text(str(os.getpid()))
    store = dist.FileStore(str(folder / "rendezvous"), len(options))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=len(options))
    dist.barrier()
    me = Rank(url, options[rank])
    results = [getattr(me, name)(*arguments, **named) for name, arguments, named in calls]
    (folder / f"{rank}.results").write_bytes(pickle.dumps(results))
    with contextlib.suppress(RuntimeError):  # The first one out hangs up on the rest.
        dist.barrier()


def fork_rank(folder, rank, *job):
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.dup2(2, 1)  # Gloo prints, and the output is the launcher's.
        run_rank(folder, rank, *job)
        status = 0
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
    finally:
        os._exit(status)


def main():
    isolate()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    # The first optimizer and the first client each import much.
    torch.optim.AdamW([torch.zeros(1)])
    warmfs.filesystem("s3")
    for line in sys.stdin:
        folder = Path(line.rstrip("\n"))
        url, options, calls = pickle.loads((folder / "job").read_bytes())
        pids = [fork_rank(folder, rank, url, options, calls) for rank in range(len(options))]
        print(*(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids), flush=True)


if __name__ == "__main__":
    main()
