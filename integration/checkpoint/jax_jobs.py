"""What the processes of test_jax.py run: `python -m integration.checkpoint.jax_jobs JOB FOLDER [PORT INDEX]`.

Each check prints its name and its result as a line of JSON, or its traceback if it fails.
"""

import dataclasses
import functools
import itertools
import json
import os
import signal
import sys
import time
import traceback
import weakref
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tools.isolation import isolate
from warmfs.checkpoint import CheckpointManager, DamagedCheckpointError, fetch, manifest, processes, save
from warmfs.checkpoint.arrays import jax as adapter

VALUES = np.arange(64 * 96, dtype=np.float32).reshape(64, 96)
STEPS, LAST_SAVED = 7, 3


@dataclasses.dataclass
class Model:
    weights: jax.Array


def spread(shape, *spec):
    return NamedSharding(Mesh(np.array(jax.devices()).reshape(shape), ("x", "y")), P(*spec))


def put(values, sharding):
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def like(values, sharding):
    return jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=sharding)


def assert_holds(array, values, sharding):
    assert (array.sharding, array.dtype, array.shape) == (sharding, values.dtype, values.shape)
    for shard in array.addressable_shards:
        assert np.array_equal(shard.data, values[shard.index])


def stats(manager):
    return manager._run.client.statistics()


def as_accelerators():
    """The CPU's devices then take the path of any others."""
    return mock.patch.multiple(adapter, _is_on_host=lambda sharding: False, _SLAB_BYTES=2048)


def train(mesh_shape, manager=None, before_save=lambda step: None):
    """Momentum, dropout and a donated state. Returns the losses by step."""
    columns, whole = spread(mesh_shape, "x", "y"), spread(mesh_shape)
    weights = np.sin(VALUES) / 10
    key = jax.random.wrap_key_data(put(np.array([0, 7], np.uint32), whole))
    state = {"w": put(weights, columns), "m": put(weights * 0, columns), "key": key}

    @functools.partial(
        jax.jit, donate_argnums=0, out_shardings=({"w": columns, "m": columns, "key": whole}, whole)
    )
    def update(state):
        key, used = jax.random.split(state["key"])
        inputs = jax.random.normal(used, (8, 64))
        loss, slope = jax.value_and_grad(lambda w: jnp.mean((jnp.tanh(inputs @ w) - 1) ** 2))(state["w"])
        momentum = 0.9 * state["m"] + slope
        return {"w": state["w"] - 5 * momentum, "m": momentum, "key": key}, loss

    first, losses = 1, {}
    if manager and manager.latest_step() is not None:
        state, first = manager.restore(like=state), manager.restored_step + 1
    for step in range(first, STEPS + 1):
        state, loss = update(state)
        losses[step] = float(loss)
        if manager:
            before_save(step)
            manager.save(step, state, wait=False)
            if step > LAST_SAVED:
                manager.wait()
    return losses


class Alone:
    """One process with four devices."""

    def any_sharding_goes_onto_any_other(self, folder, chosen=range(5)):
        shardings = [
            spread((4, 1), "x"),
            spread((2, 2), None, "y"),
            spread((2, 2), "y", "x"),
            spread((2, 2)),
            jax.sharding.SingleDeviceSharding(jax.devices()[3]),
        ]
        manager, before, shardings = CheckpointManager(folder), 0, [shardings[at] for at in chosen]
        for step, source in enumerate(shardings):
            manager.save(step, [put(VALUES + step, source)], wait=bool(step % 2))
            for target in shardings:
                assert_holds(manager.restore(like=[like(VALUES, target)])[0], VALUES + step, target)
            assert np.array_equal(manager.restore(like=[VALUES * 0])[0], VALUES + step)
            assert not (plain := manager.restore()[0]).committed
            assert np.array_equal(plain, VALUES + step)
            size = sum(each.stat().st_size for each in folder.rglob("*.safetensors"))
            assert size - before < VALUES.nbytes + 1024  # Replicas are stored once.
            before = size

    def and_so_on_accelerators(self, folder):
        with as_accelerators():
            self.any_sharding_goes_onto_any_other(folder, [1, 4])  # Each needs programs compiled.

    def odd_arrays_keep_their_kind(self, folder):
        rows = spread((2, 2), "x")
        state = {
            "keys": jax.device_put(jax.random.split(jax.random.key(1), 8), rows),
            "weak": jax.device_put(jnp.full(8, 0.5), rows),
            "half": put(VALUES.astype(jnp.bfloat16), rows),
            "nibbles": put(np.arange(8).astype(jnp.int4), rows),
            "empty": put(np.zeros((8, 0), np.int32), rows),
            "scalar": jax.device_put(jnp.int32(3), spread((2, 2))),
        }
        (manager := CheckpointManager(folder)).save(1, state, wait=False)
        for restored in (manager.restore(like=state), manager.restore()):
            for name, array in state.items():
                assert (restored[name].dtype, restored[name].shape) == (array.dtype, array.shape), name
                assert restored[name].aval.weak_type == array.aval.weak_type, name
                assert (jax.device_put(restored[name], array.sharding) == array).all(), name
        assert [each.sharding for each in manager.restore(like=state).values()] == [rows] * 5 + [
            spread((2, 2))
        ]

    def and_they_do_on_accelerators(self, folder):
        with as_accelerators():
            self.odd_arrays_keep_their_kind(folder)

    def accelerators_need_a_few_slabs_of_host_memory(self, folder):
        """Each row's chunks lie in four files."""
        values, held, most = np.tile(VALUES, (5, 1))[:256, :64], weakref.WeakSet(), [0]
        memory = adapter._Slab.memory

        def watched(slab):
            held.add(slab)
            most[0] = max(most[0], sum(each._memory is not None for each in list(held)))
            return memory(slab)

        manager, rows = CheckpointManager(folder, max_concurrency=1), spread((2, 2), "x")
        with as_accelerators(), mock.patch.object(save, "SHARD_BYTES", 1), jax.enable_x64():
            manager.save(1, [array := put(values.astype("f8"), spread((4, 1), None, "x"))])
            assert all(shard.data._npy_value is None for shard in array.addressable_shards)
            with mock.patch.object(adapter._Slab, "memory", watched), jax.set_mesh(rows.mesh):
                assert_holds(manager.restore(device=rows)[0], values.astype("f8"), rows)
        assert most[0] < len(range(0, 2 * values.nbytes, 2048)) / 8

    def a_save_outlives_donation(self, folder):
        manager, rows = CheckpointManager(folder), spread((4, 1), "x")
        bump, array = jax.jit(lambda array: array + 1, donate_argnums=0), put(VALUES, rows) + 0
        for step in range(4):
            manager.save(step, array, wait=False)
            array, old = bump(array), array
            assert old.is_deleted()
        for step in range(4):
            assert_holds(manager.restore(step, like=array), VALUES + step, rows)

    def devices_as_users_name_them(self, folder):
        (manager := CheckpointManager(folder)).save(1, put(VALUES, spread((4, 1), "x")))
        for device in (jax.devices()[2], 2, "2", "cpu:2"):
            assert manager.restore(device=device).devices() == {jax.devices()[2]}
        for device in ("cuda", "cpu:8", 8, -1, 1.5, spread((4, 1), None, None, "x")):
            with pytest.raises(ValueError, match=r"device|does not fit"):
                manager.restore(device=device)
        mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2)
        with jax.set_mesh(mesh):
            abstract = jax.eval_shape(lambda: jnp.zeros(VALUES.shape, out_sharding=P("y", None)))
            assert_holds(manager.restore(like=abstract), VALUES, NamedSharding(mesh, P("y", None)))

    def resumed(self, folder):
        return train((1, 4), CheckpointManager(folder.with_name("killed"), keep_last=2))


class Together:
    """Two processes with two devices each. The last check kills the second."""

    def __init__(self, port, index):
        from jax._src.lib import _jax

        self.is_first = index == "0"
        # Gloo would listen at the address of the machine's name.
        _jax.make_gloo_tcp_collectives = functools.partial(
            _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
        )
        jax.distributed.initialize(
            address := f"127.0.0.1:{port}",
            num_processes=2,
            process_id=int(index),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        self.rows, self.columns = spread((4, 1), "x"), spread((2, 2), None, "x")

    def each_writes_and_reads_its_share(self, folder):
        manager, whole = CheckpointManager(folder, keep_last=2), spread((2, 2))
        sent = stats(manager).bytes_uploaded
        for step in range(4):
            state = {"w": put(VALUES + step, self.rows), "all": put(VALUES[0], whole), "by": self.is_first}
            manager.save(step, state, wait=False)
        manager.wait()
        assert manager.steps() == [2, 3]
        assert stats(manager).bytes_uploaded - sent < 4 * 0.7 * VALUES.nbytes
        fetched = stats(manager).bytes_fetched
        state = manager.restore(
            like={"w": like(VALUES, halves := spread((2, 2), "x", "y")), "all": None, "by": 0}
        )
        assert stats(manager).bytes_fetched - fetched < 0.7 * VALUES.nbytes
        assert_holds(state["w"], VALUES + 3, halves)
        assert state["by"] is True
        assert_holds(manager.restore(only="w", device=self.columns)["w"], VALUES + 3, self.columns)

    def a_replicated_state_is_saved_by_one_or_by_all(self, folder):
        manager, whole = CheckpointManager(folder), spread((2, 2))
        manager.save(1, state := [put(VALUES, whole), self.is_first])
        assert manager.restore(1, like=state)[1] is True
        with mock.patch.object(processes, "_HEAD_START_SECONDS", 0.05):
            (own := CheckpointManager(folder / str(self.is_first))).save(1, state)
        assert own.restore()[1] is self.is_first

    def an_error_on_one_is_raised_on_both(self, folder):
        manager, state = CheckpointManager(folder), [put(VALUES, self.rows)]
        manager.save(1, state)
        with pytest.raises(FileExistsError):
            manager.save(1, state)
        for is_failing in (self.is_first, not self.is_first):
            write = mock.Mock(side_effect=PermissionError(13, "No")) if is_failing else save.Attempt.write
            with mock.patch.object(save.Attempt, "write", write), pytest.raises(PermissionError):
                manager.save(2, state)
        with pytest.raises(ValueError, match="states differ"):
            manager.save(2, {str(self.is_first): state[0]})
        assert [each.name for each in folder.iterdir()] == ["step-00000001"]
        manager.save(1, [put(VALUES + 1, self.rows)], overwrite=True)
        assert_holds(manager.restore(like=state)[0], VALUES + 1, self.rows)

    def both_fall_back_though_one_sees_the_damage(self, folder):
        manager = CheckpointManager(folder)
        for step in (1, 2):
            manager.save(step, Model(array := put(VALUES + step, self.rows)))
        if not self.is_first:
            last = (VALUES + 2)[-1].tobytes()
            for shard in (folder / "step-00000002").glob("*.safetensors"):
                if last in (data := shard.read_bytes()):
                    shard.write_bytes(data.replace(last, bytes(len(last))))
        with pytest.raises(DamagedCheckpointError):
            manager.restore(like=Model(array))
        assert_holds(manager.restore(like=Model(array), fallback=True).weights, VALUES + 1, self.rows)
        assert manager.restored_step == 1

    def an_absent_process_is_an_error_but_a_slow_one_is_not(self, folder):
        manager, write = CheckpointManager(folder), save.Attempt.write

        def slowly(*arguments, **named):
            time.sleep(0 if self.is_first else 1.5)
            return write(*arguments, **named)

        with (
            mock.patch.object(processes, "SILENCE_SECONDS", 0.9),
            mock.patch.object(save.Attempt, "write", slowly),
        ):
            manager.save(1, array := put(VALUES, self.rows))
        with (
            mock.patch.object(processes, "ARRIVAL_SECONDS", 0),
            pytest.raises(TimeoutError, match="never began"),
        ):
            manager.save(2 if self.is_first else 3, array)
        assert manager.steps() == [1]

    def unbroken(self, folder):
        return train((2, 2))

    def killed(self, folder):
        manager, write = CheckpointManager(folder, keep_last=2), save.Attempt.write

        def write_and_die(*arguments, **named):
            write(*arguments, **named)
            os.kill(os.getpid(), signal.SIGKILL)

        def before_save(step):
            if step > LAST_SAVED:
                manager.wait()
                processes.SILENCE_SECONDS = 0.5
                save.Attempt.write = write if self.is_first else write_and_die

        with pytest.raises(TimeoutError, match="Process 1 stopped answering"):
            train((2, 2), manager, before_save)
        return manager.steps()


def main(job, folder, *arguments):
    isolate()
    manifest.BLOCK_BYTES = fetch._SMALL_BATCH_BYTES = 512
    checks = globals()[job](*arguments)
    for name in itertools.filterfalse(lambda name: name.startswith("_"), vars(type(checks))):
        try:
            outcome = {"result": getattr(checks, name)(Path(folder, name))}
        except BaseException:
            outcome = {"failure": traceback.format_exc()}
        print("\ncheck", json.dumps([name, outcome]), flush=True)
    os._exit(0)  # JAX would wait for the dead process.


if __name__ == "__main__":
    main(*sys.argv[1:])
