"""The PyTorch datasets, in real loaders."""

import itertools
import json
import pickle
from unittest import mock

import pytest

import warmfs.data
from tests.helpers import run_python
from warmfs.data import Snapshot, TarIndex, samples

pytestmark = pytest.mark.full

ALL = list(range(23))
KINDS = ["map", "iterable", "stream"]


def number_of(sample):
    return int(sample["jpg"][: len(sample["cls"])] if isinstance(sample, dict) else sample.data)


def loader_of(kind, source, workers=0, batch_size=3, *, is_stateful=False, loader=(), **options):
    """A loader, and what has its `set_epoch`."""
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    given = {"batch_size": batch_size, "num_workers": workers, "collate_fn": list, **dict(loader)}
    if kind == "map":
        dataset = warmfs.data.MapDataset(source, number_of)
        order = given["sampler"] = warmfs.data.Sampler(dataset, **options)
    else:
        cls = warmfs.data.TarStream if kind == "stream" else warmfs.data.IterableDataset
        order = dataset = cls(source, number_of, batch_size=batch_size, **options)
    return (StatefulDataLoader if is_stateful else DataLoader)(dataset, **given), order


def flat(batches):
    return [number for batch in batches for number in batch]


def fetched(snapshot):
    return snapshot.stats().bytes_fetched


@pytest.fixture
def source(kind, files, make_shards):
    return make_shards(9, 1, 0, 7, 6) if kind == "stream" else files


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_and_workers_lose_and_repeat_nothing(kind, source):
    shares = [flat(loader_of(kind, source, 2, rank=rank, world_size=3)[0]) for rank in range(3)]
    assert sorted(flat(shares)) == ALL
    assert flat(loader_of(kind, source, shuffle=False)[0]) == ALL
    orders = {tuple(flat(loader_of(kind, source, seed=seed)[0])) for seed in (0, 0, 1)}
    assert len(orders) == 2


@pytest.mark.parametrize("kind", ["map", "iterable"])
def test_an_index_gives_the_order_of_loose_files_whatever_the_workers(kind, files, make_shards):
    loader = loader_of(kind, TarIndex.build(make_shards(9, 1, 0, 13)), 3)[0]
    assert list(loader) == list(loader_of("map", files)[0])
    assert len(loader) == 8


@pytest.mark.parametrize("compression", ["", "gz"])
def test_fewer_shards_than_readers(make_shards, compression):
    shards = make_shards(15, 8, compression=compression)
    shares = [flat(loader_of("stream", shards, 2, rank=rank, world_size=3)[0]) for rank in range(3)]
    assert sorted(flat(shares)) == ALL
    assert all(shares)


@pytest.mark.parametrize(
    ("kind", "options", "count"),
    [
        ("map", {"uneven": "drop"}, 7),
        ("iterable", {"uneven": "pad"}, 8),
        ("stream", {"samples_per_rank": 8}, 8),
    ],
)
def test_ranks_can_take_equal_steps(kind, make_shards, options, count):
    shards = make_shards(12, 2, 9)
    source = shards if kind == "stream" else TarIndex.build(shards)
    for rank in range(3):
        batches = list(loader_of(kind, source, 2, rank=rank, world_size=3, **options)[0])
        assert list(map(len, batches)) == [3, 3, count - 6]


@pytest.mark.parametrize("kind", KINDS)
def test_persistent_workers_follow_epochs_and_resumes(kind, source):
    loader, order = loader_of(kind, source, 2, loader={"persistent_workers": True})
    first = list(loader)
    order.set_epoch(1)
    second, states = [], []
    for count, batch in enumerate(loader, 1):
        second.append(batch)
        states.append(json.loads(json.dumps(order.state_after(loader, count))))
    assert first != second
    for count, state in enumerate(states, 1):
        order.resume(state)
        order.set_epoch(order.epoch)
        assert list(loader) == second[count:]
    order.resume(states[0])
    list(itertools.islice(loader, 2))
    order.resume(order.state_after(loader, 2))
    assert list(loader) == second[3:]
    order.set_epoch(0)
    assert list(loader) == first


def test_spawned_workers(files, make_shards):
    """One loader, since each spawned worker takes seconds to import PyTorch."""
    from torch.utils.data import ChainDataset, DataLoader

    shards = make_shards(9, 14)
    parts = [warmfs.data.IterableDataset(source, number_of) for source in (files, TarIndex.build(shards))]
    parts.append(pickle.loads(pickle.dumps(warmfs.data.TarStream(shards, number_of))))
    spawning = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    loader = DataLoader(ChainDataset(parts), batch_size=None, **spawning)
    for epoch in (0, 1):
        for part in parts:
            part.set_epoch(epoch)
        assert list(loader) == flat(parts)


@pytest.mark.parametrize("kind", ["map", "iterable"])
def test_resuming_on_other_ranks_and_workers_downloads_only_the_rest(kind, files):
    seen = []
    for rank in range(2):
        loader, order = loader_of(kind, files, 2, rank=rank, world_size=2)
        order.set_epoch(4)
        seen += flat(itertools.islice(loader, 2))
        state = order.state_after(loader, 2)
    rest, before = [], fetched(files)
    for rank in range(3):
        loader, order = loader_of(kind, files, 0, 2, rank=rank, world_size=3)
        order.resume(state)
        rest += flat(loader)
    assert sorted(seen + rest) == ALL
    assert fetched(files) - before == sum(len(str(number)) for number in rest)


def test_a_stream_resumes_inside_a_shard_without_downloading_what_it_skips(make_shards):
    shards = make_shards(40, 40, size=20_000)
    loader, stream = loader_of("stream", shards, 0, 5, shuffle_buffer=8)
    batches = iter(loader)
    seen = flat(itertools.islice(batches, 14))
    state, rest = stream.state_after(loader, 14), flat(batches)
    stream.resume(state)
    before = fetched(shards)
    assert flat(loader) == rest
    assert sorted(seen + rest) == list(range(80))
    assert fetched(shards) - before < 18 * 42_000


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_torchdata_resumes_exactly(kind, source, workers):
    loader, order = loader_of(kind, source, workers, is_stateful=True)
    order.set_epoch(3)
    batches = iter(loader)
    seen = [next(batches) for _ in range(3)]
    state, rest = pickle.dumps(loader.state_dict()), list(batches)
    assert sorted(flat(seen + rest)) == ALL
    loader, order = loader_of(kind, source, workers, is_stateful=True)
    loader.load_state_dict(pickle.loads(state))
    assert list(loader) == rest
    assert sorted(flat(loader)) == ALL


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_that_does_not_fit_is_refused(kind, source, tmp_path):
    loader, order = loader_of(kind, source)
    next(iter(loader))
    state = order.state_after(loader, 1)
    with pytest.raises(ValueError, match="saved with seed=0, and not 1"):
        loader_of(kind, source, seed=1)[1].resume(state)
    with pytest.raises(ValueError, match="another snapshot"):
        loader_of(kind, Snapshot.take(source.url(0)))[1].resume(state)
    if kind != "map":
        with pytest.raises(ValueError, match="batch_size=5"):
            order.state_after(loader_of(kind, source, 2, 5)[0], 1)
    if kind == "stream":
        with pytest.raises(ValueError, match="world_size=1, and not 2"):
            loader_of(kind, source, rank=0, world_size=2)[1].resume(state)
        order.resume(state | {"cursors": state["cursors"] * 2})
        with pytest.raises(ValueError, match="num_workers=2, and not 1"):
            list(loader)


def test_a_map_dataset_fetches_ahead_only_what_will_be_asked(files):
    from torch.utils.data import BatchSampler, DataLoader, Subset

    dataset, every_byte = warmfs.data.MapDataset(files), sum(map(files.size, ALL))
    assert (dataset[-1], list(DataLoader(Subset(dataset, [4, 2]), 2))) == (
        ("22", b"22"),
        [(("04", "02"), (b"4", b"2"))],
    )
    with pytest.raises(IndexError):
        dataset[23]
    before, batches = fetched(files), list(BatchSampler(warmfs.data.Sampler(dataset), 2, False))
    assert len(dataset.__getitems__(batches[0])) == 2
    assert fetched(files) - before == every_byte
    for batch in batches[1:3] + batches[4::2] + batches[:1] + [batches[1][::-1]]:
        assert list(map(number_of, dataset.__getitems__(batch))) == batch


def test_a_subclass_is_not_bypassed_and_its_batches_are_still_fetched_at_once(files, monkeypatch):
    from torch.utils.data import DataLoader

    class Labelled(warmfs.data.MapDataset):
        def __getitem__(self, index):
            return super().__getitem__(index).name

    dataset, reads = Labelled(files), mock.Mock(wraps=warmfs.data.datasets.read_samples)
    monkeypatch.setattr(warmfs.data.datasets, "read_samples", reads)
    assert sorted(flat(DataLoader(dataset, 4, sampler=warmfs.data.Sampler(dataset)))) == list(files)
    assert sorted(flat(DataLoader(dataset, 4, shuffle=True))) == list(files)
    assert reads.call_count == 6


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_a_wrapper_that_asks_for_one_sample_at_a_time_is_fetched_ahead_for(files, monkeypatch, workers):
    dataset, fetchers = warmfs.data.MapDataset(files, number_of), mock.Mock(wraps=samples.Fetcher)
    monkeypatch.setattr(warmfs.data.datasets, "Fetcher", fetchers)
    monkeypatch.setattr(warmfs.data.datasets, "this_worker", lambda: (0, workers))
    own = [index for index in warmfs.data.Sampler(dataset) if index.position // 3 % workers == 0]
    assert [(dataset[index], dataset[index]) for index in own] == list(zip(own, own, strict=True))
    assert fetchers.call_count == min(workers, 2)  # Its first guess is that a batch is one sample.


def test_lightning_can_tell_that_a_sampler_is_split_already(files):
    from torch.utils.data import DistributedSampler

    sampler = warmfs.data.Sampler(warmfs.data.MapDataset(files), rank=1, world_size=3)
    assert isinstance(sampler, DistributedSampler)
    assert (sampler.rank, sampler.num_replicas, len(sampler)) == (1, 3, 8)


def test_real_ranks_agree_on_a_snapshot_and_finish_together(files, tmp_path):
    script = """
        import os, sys, torch, warmfs.data
        import torch.distributed as dist

        folder, rank = sys.argv[1], int(os.fork() == 0)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
        snapshot = warmfs.data.Snapshot.take(f"{folder}/files", keep_at=f"{folder}/kept")
        warmfs.data.IterableDataset(snapshot)
        dataset = warmfs.data.IterableDataset(snapshot, lambda each: int(each.data), uneven="pad")
        seen = torch.zeros(23)
        for batch in torch.utils.data.DataLoader(dataset, 1, num_workers=1):
            dist.all_reduce(step := torch.zeros(23).index_fill(0, batch, 1))
            seen += step
        dist.destroy_process_group()
        if not rank:
            print(int(seen.min()), int(seen.sum()), os.wait()[1])
    """
    result = run_python(script, tmp_path)
    assert result.stdout == "1 24 0\n", result.stderr
    assert result.stderr.count("23 samples do not divide among 2 ranks") == 2


def test_a_second_epoch_in_new_workers_makes_no_request(minio, tmp_path):
    from tests.data.shards import shard
    from tools.fault_proxy import FaultProxy

    root = f"{minio.name}/{tmp_path.name}"
    direct = warmfs.filesystem("s3", **minio.options())
    direct.pipe({f"{root}/files/{number}": b"%d" % number for number in ALL})
    direct.pipe({f"{root}/shards/{n}.tar": shard(ALL[n::2], size=150_000) for n in range(2)})
    with FaultProxy(minio.endpoint) as proxy:
        options = minio.options(proxy.url) | {"cache_dir": tmp_path, "cache_bytes": "8MiB"}
        loose, shards = (Snapshot.take(f"s3://{root}/{name}", **options) for name in ("files", "shards"))
        TarIndex.build(Snapshot.take(f"s3://{root}/shards", **minio.options()), keep_at=tmp_path / "index")
        index = TarIndex.load(tmp_path / "index", shards)
        loaders = [loader_of(*each, 2) for each in [("map", loose), ("iterable", index), ("stream", shards)]]
        for epoch in (0, 1):
            proxy.reset()
            for loader, order in loaders:
                order.set_epoch(epoch)
                assert sorted(flat(loader)) == ALL
        assert proxy.requests == []
    direct.rm(root, recursive=True)
