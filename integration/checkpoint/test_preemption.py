"""SIGTERM among real ranks and loaders. tests/checkpoint has the cases of one plain process."""

import socket
import subprocess
import sys

import numpy
import pytest

from tests.helpers import WAIT
from tools import fault_proxy as faults
from warmfs.checkpoint import CheckpointManager

pytestmark = pytest.mark.full


def saved(manager):
    return {step: manager.restore(step)["weights"].tolist() for step in manager.steps()}


@pytest.mark.parametrize("is_sharded", [False, True], ids=["replicated", "dcp"])
@pytest.mark.parametrize("step", [4, 5], ids=["being saved", "after a save"])
def test_a_signal_to_one_rank_stops_all_at_that_step(jobs, is_sharded, step):
    jobs.run("loop", 2, (step, "SIGTERM"), is_sharded=is_sharded, every=4)
    assert saved(jobs.manager()) == {4: [4] * 4, step: [step] * 4}


def test_ranks_with_folders_of_their_own_each_save(jobs):
    jobs.run("loop", 2, (3, "SIGTERM"), own_folders=True)
    assert saved(jobs.manager("/0")) == saved(jobs.manager("/1")) == {3: [3] * 4}


def test_a_failed_save_is_an_error_on_every_rank(jobs):
    jobs.proxy.spoil(faults.error(403, "AccessDenied"), method="PUT")
    log = jobs.run("loop", 2, (3, "SIGTERM"), status=1).log
    assert "The save on preemption failed on rank 0" in log


def test_the_workers_of_a_loader_outlive_a_signal_to_the_group(jobs):
    jobs.run("loop", 1, (5, "group"), workers=2, accumulation=12)
    assert saved(jobs.manager()) == {12: [12] * 4}


def test_the_death_of_older_workers_does_not_stop_the_save(jobs):
    jobs.run("loop", 1, (5, "group"), workers=2, early=True)
    assert saved(jobs.manager()) == {5: [5] * 4}


JAX_PROCESS = """
import signal, sys
import jax, numpy
from warmfs.checkpoint import CheckpointManager

address, rank, url = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_cpu_collectives_implementation", None)  # Those would listen beyond loopback.
how = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
jax.distributed.initialize(address, 2, rank, **how)
sharding = jax.NamedSharding(jax.sharding.Mesh(numpy.array(jax.devices()), "x"), jax.P("x"))
for name in ("plain", "sharded"):
    try:
        with CheckpointManager(f"{url}/{name}").save_on_preemption() as preemption:
            for step in range(1, 20):
                weights = numpy.full(4, step, "float32")
                if name == "sharded":
                    weights = jax.make_array_from_callback((4,), sharding, weights.__getitem__)
                if (step, rank) == (11, 1):
                    signal.raise_signal(signal.SIGTERM)
                preemption.end_step(step, {"weights": weights})
    except SystemExit as error:
        print(step, error.code)
"""


def test_the_processes_of_a_jax_job_agree(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = [[sys.executable, "-c", JAX_PROCESS, address, str(rank), tmp_path] for rank in range(2)]
    processes = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
    try:
        assert [each.communicate(timeout=2 * WAIT)[0] for each in processes] == ["11 143\n" * 2] * 2
    finally:
        for each in processes:
            each.kill()
    for name in ("plain", "sharded"):
        manager = CheckpointManager(tmp_path / name)
        assert manager.steps() == [11]
        assert manager.restore(into={"weights": numpy.zeros(4, "float32")})["weights"].tolist() == [11] * 4
