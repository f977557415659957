"""torch.distributed.checkpoint in one process."""

import dataclasses
import json
import os
import pickle
import uuid

import pytest

import warmfs
from tests.helpers import KIB
from tools.fault_proxy import FaultProxy
from warmfs.checkpoint import CheckpointManager, DamagedCheckpointError, manifest
from warmfs.errors import ObjectChangedError

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:torch.distributed is .*single process")]


@pytest.fixture(scope="module")
def torch():
    import torch  # Not at the top: `make test` collects this file without PyTorch.

    return torch


@pytest.fixture(scope="module")
def dcp():
    import torch.distributed.checkpoint

    return torch.distributed.checkpoint


@pytest.fixture
def fs():
    return warmfs.filesystem("memory")


@pytest.fixture
def url(fs):
    yield (url := f"memory://{uuid.uuid4().hex}")
    if fs.exists(url):
        fs.rm(url, recursive=True)


@pytest.fixture
def manager(url):
    return CheckpointManager(url)


@pytest.fixture
def failure_of(dcp):
    def failure_of(function, *arguments, **named):
        with pytest.raises(dcp.CheckpointException) as caught:
            function(*arguments, **named)
        return caught.value.failures[0][0]

    return failure_of


def test_a_model_and_its_optimizer_train_on_as_if_never_stopped(torch, dcp, manager):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
        model[2].weight = model[0].weight
        return model, torch.optim.Adam(model.parameters(), lr=0.1 / seed)

    def train(model, optimizer):
        model(torch.arange(12.0).view(3, 4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model.state_dict()

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    first, second = build(1), build(2)
    train(*first)
    dcp.save(state_of(*first), storage_writer=manager.dcp_writer(1))
    dcp.load(state := state_of(*second), storage_reader=manager.dcp_reader())
    set_state_dict(*second, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    torch.testing.assert_close(train(*second), train(*first), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved_as", "loaded_as"),
    [
        ("float32", "bfloat16"),
        ("bfloat16", "float64"),
        ("float8_e4m3fn", "float32"),
        ("complex128", "complex64"),
        ("int64", "float32"),
    ],
)
def test_a_tensor_loads_into_another_type(torch, dcp, manager, monkeypatch, saved_as, loaded_as):
    monkeypatch.setattr(manifest, "BLOCK_BYTES", KIB)
    values = torch.randn(33, 47, generator=torch.Generator().manual_seed(0)) * 9
    saved = {"rows": values, "columns": values.T, "one": values[0, 0], "none": values[:0]}
    saved = {key: tensor.to(getattr(torch, saved_as)) for key, tensor in saved.items()}
    dcp.save(saved, storage_writer=manager.dcp_writer(1))
    loaded = {key: torch.zeros_like(each, dtype=getattr(torch, loaded_as)) for key, each in saved.items()}
    dcp.load(loaded, storage_reader=manager.dcp_reader())
    expected = {key: tensor.to(getattr(torch, loaded_as)) for key, tensor in saved.items()}
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


def test_the_metadata_and_metrics_are_stored(torch, dcp, manager):
    dcp.save({"w": torch.ones(2)}, storage_writer=manager.dcp_writer(1, {"loss": 2}, metadata={"git": "abc"}))
    assert (manager.metadata(), manager.metrics()) == ({"git": "abc"}, {"loss": 2})


def test_elements_of_16_bytes_are_copied_at_any_address(torch):
    from warmfs.checkpoint.arrays.torch import describe

    saved = torch.randn(5, 3, dtype=torch.complex128).conj()
    memory = memoryview(bytearray(saved.nbytes + 1))[1:]
    describe(saved).body.read(0, memory)
    describe(own := torch.zeros(3, 5, dtype=torch.complex128).T).body.write(0, memory)
    assert own.equal(saved)


@pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage)")
def test_a_pickled_tensor_runs_no_code(torch, dcp, manager, tmp_path, monkeypatch, failure_of):
    class Making:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    state, save = {"w": torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)}, torch.save
    monkeypatch.setattr(torch, "save", lambda _, stream: save(Making(), stream))
    dcp.save(state, storage_writer=manager.dcp_writer(1))
    assert isinstance(manager.restore()["w"]["chunks"][0]["data"], bytes)
    failure = failure_of(dcp.load, state, storage_reader=manager.dcp_reader())
    assert (type(failure), list(tmp_path.iterdir())) == (pickle.UnpicklingError, [])


def test_parameters_of_any_class_are_saved_and_filled(torch, dcp, manager):
    class Marked(torch.nn.Parameter):
        pass

    dcp.save({"w": Marked(torch.arange(3.0))}, storage_writer=manager.dcp_writer(1))
    dcp.load({"w": (target := Marked(torch.zeros(3)))}, storage_reader=manager.dcp_reader())
    assert (target.tolist(), target.requires_grad) == ([0, 1, 2], True)


@pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage)")
def test_it_saves_and_loads_what_dcps_own_writer_does(torch, dcp, manager, tmp_path, monkeypatch):
    from torch.utils._pytree import tree_map_only

    class Marked(torch.Tensor):
        pass

    class Wrapper(torch.Tensor):
        def __new__(cls, inner):
            (made := cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)).inner = inner
            return made

        @classmethod
        def __torch_dispatch__(cls, function, types, arguments=(), named=None):
            result = function(*tree_map_only(cls, lambda each: each.inner, arguments), **named or {})
            return tree_map_only(torch.Tensor, cls, result)

    class Noting(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            return plans, dataclasses.replace(metadata, planner_data={"seed": b"1", "mean": torch.ones(1)})

    def state_of(number):
        def values():
            return torch.eye(3) * number

        optimizer = torch.optim.SGD([torch.nn.Parameter(values())], lr=number)
        return {
            "marked": values().as_subclass(Marked),
            "wrapped": Wrapper(values()),
            "quantized": torch.quantize_per_tensor(values(), 0.5, 0, torch.qint8),
            "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [5.0, 8.0], 1 / number).state_dict(),
            "others": {"set": {number}, "size": torch.Size([number]), "version": torch.__version__},
            "\ud83d\ude00": values(),
        }

    def load(reader, **others):
        dcp.load(state := state_of(1) | others, storage_reader=reader)
        return repr(state | {"wrapped": state["wrapped"].inner})

    for cls in (Marked, Wrapper):  # So that pickle can find them.
        cls.__qualname__ = cls.__name__
        monkeypatch.setitem(globals(), cls.__name__, cls)
    for writer in (dcp.FileSystemWriter(tmp_path), manager.dcp_writer(1)):
        dcp.save(state_of(2), storage_writer=writer, planner=Noting())
    with torch.serialization.safe_globals([Marked, Wrapper]):
        assert load(manager.dcp_reader()) == load(dcp.FileSystemReader(tmp_path))
        dcp.load({"marked": (own := Wrapper(torch.zeros(3, 3)))}, storage_reader=manager.dcp_reader())
    assert own.inner.equal(manager.restore()["marked"])
    assert manager.dcp_reader().read_metadata().planner_data == {"seed": b"1", "mean": 1}


def test_a_tensor_that_cannot_be_saved_or_filled_is_named(torch, dcp, manager, fs, url, failure_of):
    odd = {"odd": torch.eye(2).to_sparse()}
    failure = failure_of(dcp.save, odd, storage_writer=manager.dcp_writer(1))
    assert (type(failure), "'odd'" in str(failure), fs.find(url)) == (TypeError, True, [])
    dcp.save({"odd": torch.eye(2)}, storage_writer=manager.dcp_writer(1))
    failure = failure_of(dcp.load, odd, storage_reader=manager.dcp_reader())
    assert (type(failure), "'odd'" in str(failure)) == (TypeError, True)


def test_the_empty_state_planner_rebuilds_the_nesting(torch, dcp, manager):
    from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

    def load(**choice):
        planner, state = _EmptyStateDictLoadPlanner(**choice), {}
        _load_state_dict(state, storage_reader=manager.dcp_reader(), planner=planner, no_dist=True)
        return state

    saved = {"model": {"a.b": torch.ones(2).bfloat16(), "list": [torch.eye(2), torch.tensor(3)]}, "epoch": 7}
    dcp.save(saved, storage_writer=manager.dcp_writer(1))
    torch.testing.assert_close(load(), saved, rtol=0, atol=0)
    torch.testing.assert_close(load(keys={"model"}), {"model": saved["model"]}, rtol=0, atol=0)


def test_planners_may_transform_what_they_save_and_load(torch, dcp, manager):
    class Halving(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            return super().resolve_data(item).half()

    class Doubling(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return torch.empty(item.lengths)

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(2 * tensor)

    saved = {str(number): torch.full((5,), float(number)) for number in range(20)}
    dcp.save(saved, storage_writer=manager.dcp_writer(1), planner=Halving())
    loaded = {key: torch.zeros(5) for key in saved}
    dcp.load(loaded, storage_reader=manager.dcp_reader(), planner=Doubling())
    torch.testing.assert_close(loaded, {key: 2 * each for key, each in saved.items()}, rtol=0, atol=0)


def test_a_planner_that_breaks_its_plan_commits_nothing(torch, dcp, manager, fs, url, failure_of):
    class Reshaping(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            return super().resolve_data(item).flatten()

    class Dropping(dcp.DefaultSavePlanner):
        def finish_plan(self, plan):
            return dataclasses.replace(plan, items=plan.items[1:])

    for planner, value in [(Reshaping(), torch.eye(2)), (Dropping(), torch.eye(2)), (Dropping(), "text")]:
        state = {"first": value, "second": torch.ones(2)}
        failure = failure_of(dcp.save, state, storage_writer=manager.dcp_writer(1), planner=planner)
        assert (type(failure), "'first'" in str(failure), fs.find(url)) == (ValueError, True, [])


def test_hundreds_of_small_tensors_cost_one_request(torch, dcp, minio):
    saved = {f"layer{number}": torch.full((64,), number) for number in range(400)} | {"epoch": 3}
    loaded = {key: torch.zeros(64, dtype=torch.int64) for key in saved} | {"epoch": 0}
    with FaultProxy(minio.endpoint) as proxy:
        manager = CheckpointManager(f"s3://{minio.name}/{uuid.uuid4().hex}", **minio.options(proxy.url))
        dcp.save(saved, storage_writer=manager.dcp_writer(1))
        reader = manager.dcp_reader()
        proxy.reset()
        dcp.load(loaded, storage_reader=reader)
        assert proxy.methods() == ["GET"]
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def test_only_the_keys_in_the_plan_are_fetched(torch, dcp, manager, fs):
    dcp.save({key: torch.full((2**17,), key) for key in range(3)}, storage_writer=manager.dcp_writer(1))
    loaded, reader = {1: torch.zeros(2**17, dtype=torch.int64)}, manager.dcp_reader()
    before = fs.stats().bytes_fetched
    dcp.load(loaded, storage_reader=reader)
    assert (fs.stats().bytes_fetched - before, loaded[1].unique().tolist()) == (1024 * KIB, [1])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda fs, name: fs.pipe(name, fs.cat(name)[:-1] + b"!"), "do not match their checksum"),
        (lambda fs, name: fs.pipe(name, fs.cat(name)[:-1]), "the shard has"),
        (lambda fs, name: fs.rm(name), "the shard is missing"),
    ],
    ids=["changed", "cut", "missing"],
)
def test_damage_names_the_step_the_shard_and_the_tensor(
    torch, dcp, manager, fs, url, failure_of, spoil, cause
):
    dcp.save({"w": torch.ones(9)}, storage_writer=manager.dcp_writer(4))
    [shard] = fs.glob(f"{url}/*/*.safetensors")
    spoil(fs, shard)
    failure = failure_of(dcp.load, {"w": torch.zeros(9)}, storage_reader=manager.dcp_reader())
    assert isinstance(failure, DamagedCheckpointError)
    assert f"Step 4 is damaged in tensor 'w' of shard {shard.rpartition('/')[2]}" in str(failure)
    assert cause in str(failure)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda node: node["chunks"].clear(), "do not fill it"),
        (lambda node: node["chunks"][0].update(raw_dtype="complex32"), "do not fit its type"),
        (lambda node: node["chunks"][0].update(raw_dtype="save"), "has no type 'save'"),
        (lambda node: node.update(dtype="save"), "has no type 'save'"),
    ],
    ids=["a hole", "a chunk's size", "a chunk's type", "the type"],
)
def test_a_malformed_tensor_is_refused_before_anything_is_loaded(torch, dcp, manager, fs, url, spoil, cause):
    dcp.save({"w": torch.ones(2, dtype=torch.complex128)}, storage_writer=manager.dcp_writer(1))
    data = fs.cat(name := f"{url}/step-00000001/manifest.json")
    parsed, trees = manifest.parse_manifest(data), {key: json.loads(data)[key] for key in ("state", "dcp")}
    spoil(trees["state"]["dict"][0][1])
    fs.pipe(name, manifest.build_manifest(parsed.attempt, 1, {}, parsed.shards, trees))
    with pytest.raises(OSError if "no type" in cause else DamagedCheckpointError, match=cause):
        manager.dcp_reader()


def test_a_reader_never_loads_another_save_than_it_opened(torch, dcp, manager, failure_of):
    dcp.save({"w": torch.ones(2)}, storage_writer=manager.dcp_writer(1))
    reader = manager.dcp_reader()
    dcp.save({"w": torch.zeros(2)}, storage_writer=manager.dcp_writer(1, overwrite=True))
    assert isinstance(failure_of(dcp.load, {"w": torch.ones(2)}, storage_reader=reader), ObjectChangedError)


def test_a_writer_can_be_pickled_before_and_after_use(torch, dcp, tmp_path):
    manager = CheckpointManager(tmp_path)
    writer = manager.dcp_writer(1, overwrite=True)
    for value in (1, 2):
        dcp.save({"w": torch.tensor(value)}, storage_writer=(writer := pickle.loads(pickle.dumps(writer))))
        assert manager.restore() == {"w": value}


def test_mistakes_are_explained(dcp, manager):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        manager.dcp_reader()
    manager.save(1, {"epoch": 1})
    with pytest.raises(ValueError, match="read it with restore"):
        manager.dcp_reader()
    with pytest.raises(ValueError, match="Leave checkpoint_id out"):
        dcp.save({}, storage_writer=manager.dcp_writer(2), checkpoint_id="elsewhere")
    dcp.save({}, storage_writer=manager.dcp_writer(2))
    with pytest.raises(ValueError, match="Leave checkpoint_id out"):
        dcp.load({}, storage_reader=manager.dcp_reader(), checkpoint_id="elsewhere")
