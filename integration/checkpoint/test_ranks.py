"""Real gloo processes save to MinIO and load from it. ranks.py is what they run."""

import errno
import os
import pickle
import signal
import subprocess
import sys
import uuid

import pytest

from tests.helpers import KIB, MIB
from tools import fault_proxy as faults
from tools.fault_proxy import FaultProxy
from warmfs.checkpoint import CheckpointManager, DamagedCheckpointError

pytestmark = pytest.mark.full


def call(name, *arguments, **named):
    return name, arguments, named


def is_shard(request):
    return request.path.endswith(".safetensors")


def is_manifest(request):
    return request.path.endswith("manifest.json")


class Job:
    """One run's folder in the bucket, and groups of ranks that work on it."""

    def __init__(self, launcher, bucket, folders):
        self._launcher, self._bucket, self._folders = launcher, bucket, folders
        self.prefix = uuid.uuid4().hex
        self.url = f"s3://{bucket.name}/{self.prefix}"
        self.manager = CheckpointManager(self.url, **bucket.options())

    def launch(self, count, calls, proxies=None, **options):
        """Returns the exit codes. `proxies` are by rank."""
        self._folder = self._folders.mktemp("ranks")
        endpoints = {rank: proxy.url for rank, proxy in (proxies or {}).items()}
        each = [self._bucket.options(endpoints.get(rank)) | options for rank in range(count)]
        (self._folder / "job").write_bytes(pickle.dumps((self.url, each, calls)))
        print(self._folder, file=self._launcher.stdin, flush=True)
        return [int(code) for code in self._launcher.stdout.readline().split()]

    def run(self, count, *calls, **options):
        """For each call, its result on each rank."""
        codes = self.launch(count, calls, **options)
        assert codes == [0] * count, "\n".join(path.read_text() for path in self._folder.glob("*.error"))
        results = [pickle.loads((self._folder / f"{rank}.results").read_bytes()) for rank in range(count)]
        return [list(each) for each in zip(*results, strict=True)]

    def killing(self, rank, *, lands):
        """A fault. The request reaches the store only if it `lands`."""

        def fault(request, forward):
            response = forward(request) if lands else None
            os.kill(int((self._folder / f"{rank}.pid").read_text()), signal.SIGKILL)
            return response

        return fault

    def keys(self, step=None):
        return self._bucket.keys(f"{self.prefix}/step-" + ("" if step is None else f"{step:08}/"))

    def shards(self, step):
        return [key for key in self.keys(step) if key.endswith(".safetensors")]


@pytest.fixture(scope="module")
def launcher(request):
    with subprocess.Popen(
        [sys.executable, "-m", "integration.checkpoint.ranks"],
        cwd=request.config.rootpath,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process


@pytest.fixture
def job(launcher, minio, tmp_path_factory):
    return Job(launcher, minio, tmp_path_factory)


@pytest.fixture
def proxy(minio):
    with FaultProxy(minio.endpoint) as proxy:
        yield proxy


def failure_of(results, rank=0):
    """Every rank must have heard of the failure of that one."""
    assert [list(each) for each in results] == [[rank]] * len(results)
    assert len({repr(each[rank]) for each in results}) == 1
    return results[0][rank]


def test_a_state_saved_on_two_ranks_loads_on_one_two_and_three(job):
    saved, expected, other = job.run(
        2, call("save", 1, metrics={"loss": 0.5}), call("expected", 1), call("expected", 9)
    )
    assert saved == [{}, {}]
    assert expected[0] != other[0]
    assert (job.manager.steps(), job.manager.metrics(), len(job.shards(1))) == ([1], {"loss": 0.5}, 2)
    job.manager.verify()
    for count in (1, 2, 3):
        assert job.run(count, call("load")) == [expected[:1] * count]


def test_restore_assembles_whole_tensors_under_flat_keys_and_unpickles_nothing(job):
    _, (restored, _), (expected, _) = job.run(2, call("save", 1), call("restore"), call("expected", 1))
    tensors = {f"model.{name}": each for name, each in expected["model"].items()}
    for number, moments in expected["optimizer"]["state"].items():
        tensors |= {f"optimizer.state.{number}.{name}": each for name, each in moments.items()}
    tensors |= {name: expected[name] for name in ("half", "scale", "nothing", "rng")}
    assert {key: each for key, each in restored.items() if not isinstance(each, bytes)} == tensors
    for key in ("notes.seed", "notes.seen", "optimizer.param_groups.0.lr"):
        assert restored[key].startswith(b"PK")  # As `torch.save` wrote it.


@pytest.mark.parametrize(
    ("victim", "when", "lands"),
    [(0, is_shard, True), (0, is_manifest, False), (1, is_shard, True)],
    ids=["the coordinator at its shard", "the coordinator at the manifest", "another at its shard"],
)
def test_a_killed_rank_leaves_the_earlier_step_and_the_next_save_clears_up(job, proxy, victim, when, lands):
    proxy.spoil(
        job.killing(victim, lands=lands),
        method="PUT",
        when=lambda request: when(request) and "step-00000002" in request.path,
        times=1,
    )
    codes = job.launch(2, [call("save", 1), call("save", 2, seed=7)], {victim: proxy}, keep_last=2)
    assert (codes[victim], codes[1 - victim]) == (-signal.SIGKILL, 1)
    assert job.manager.steps() == [1]
    assert (leftovers := set(job.keys(2)))

    earlier, first, saved, later, second = job.run(
        2, call("load"), call("expected", 1), call("save", 2), call("load"), call("expected", 2), keep_last=2
    )
    assert (earlier, saved, later) == (first, [{}, {}], second)
    assert job.manager.steps() == [1, 2]
    assert leftovers.isdisjoint(job.keys())
    job.manager.verify(1)


def test_a_coordinator_killed_as_the_manifest_lands_leaves_a_whole_step(job, proxy):
    proxy.spoil(job.killing(0, lands=True), method="PUT", when=is_manifest, times=1)
    assert job.launch(2, [call("save", 1)], {0: proxy}) == [-signal.SIGKILL, 1]
    loaded, expected = job.run(2, call("load"), call("expected", 1))
    assert loaded == expected


def test_a_rank_that_cannot_write_fails_all_and_a_later_step_clears_up(job, proxy):
    proxy.spoil(faults.error(403, "AccessDenied"), method="PUT", when=is_shard, times=1)
    refused, saved = job.run(2, call("save", 1), call("save", 2), proxies={1: proxy}, keep_last=1)
    assert isinstance(failure_of(refused, rank=1), PermissionError)
    assert saved == [{}, {}]
    assert job.keys() == job.keys(2) != []


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_async_save_keeps_the_state_as_it_was_when_called(job, kind):
    _, loaded, expected = job.run(2, call("save_in_background", 1, kind), call("load"), call("expected", 1))
    assert loaded == expected


def test_cached_plans_serve_several_steps_and_a_changed_state(job):
    saves = [call("save", step, caches_plans=True, extra=["new"] * (step > 2)) for step in (1, 2, 3, 4)]
    checks = [call(name, step) for step in (1, 2, 3, 4) for name in ("load", "expected")]
    results = job.run(2, *saves, *checks, call("restore", 2), call("restore", 4))
    assert results[:4] == [[{}, {}]] * 4
    assert results[4:12:2] == results[5:12:2]
    assert ["new" in restored for restored, _ in results[12:]] == [False, True]


def test_a_refused_save_does_not_spoil_the_cache_of_plans(job):
    cached = {"caches_plans": True}
    _, first_refusal, first, second_refusal, second, (restored, _) = job.run(
        2,
        call("save", 1),
        call("save", 1, **cached),
        call("save", 2, **cached),
        call("save", 2, extra=["new"], **cached),
        call("save", 3, extra=["new"], **cached),
        call("restore"),
    )
    assert isinstance(failure_of(first_refusal), FileExistsError)
    assert isinstance(failure_of(second_refusal), FileExistsError)
    assert first == second == [{}, {}]
    assert restored["new"][:2] == ("torch.int64", (6,))


def test_retention_removes_the_shards_of_every_rank(job):
    job.run(2, *(call("save", step) for step in (1, 2, 3, 4)), keep_last=2)
    assert job.manager.steps() == [3, 4]
    assert job.keys() == job.keys(3) + job.keys(4)
    job.manager.verify(3)


def test_an_existing_step_is_replaced_only_on_purpose(job):
    _, refused, kept, expected = job.run(
        2, call("save", 1), call("save", 1, seed=2), call("load"), call("expected", 1)
    )
    assert isinstance(failure_of(refused), FileExistsError)
    assert "overwrite=True" in str(failure_of(refused))
    assert kept == expected
    assert len(old := set(job.shards(1))) == 2

    _, loaded, expected = job.run(
        2, call("save", 1, seed=2, overwrite=True), call("load"), call("expected", 2)
    )
    assert loaded == expected
    assert old.isdisjoint(job.shards(1))


def test_saving_below_the_latest_step_needs_rewind(job):
    _, refused, _, loaded, expected = job.run(
        2, call("save", 3), call("save", 2), call("save", 2, rewind=True), call("load"), call("expected", 2)
    )
    assert "rewind=True" in str(failure_of(refused))
    assert (loaded, job.manager.steps()) == (expected, [2])


def test_each_rank_copies_its_frozen_tensors_also_after_a_restart(job):
    first, _ = job.run(2, call("save_fine_tuned", 1), call("save_fine_tuned", 2))
    third, fourth = job.run(2, call("save_fine_tuned", 3), call("save_fine_tuned", 4))
    assert min(first) > 2 * MIB
    assert 0 < min(third + fourth) <= max(third + fourth) < 8 * KIB
    job.manager.verify(4)


def test_each_rank_fetches_only_its_own_rows(job):
    assert job.run(2, call("round_trip_rows", 1)) == [[(True, 8 * MIB)] * 2]


def test_a_rank_may_have_nothing_to_write(job):
    _, (restored, _) = job.run(2, call("save_one_tensor", 1), call("restore"))
    assert restored["only"][:2] == ("torch.int64", (3,))
    assert len(job.shards(1)) == 1


def test_every_rank_hears_of_a_damaged_shard(job, minio):
    job.run(2, call("save", 1))
    shard = job.shards(1)[0]
    data = minio.get(shard).data
    minio.put(shard, bytes(byte ^ 1 for byte in data))
    for failures in job.run(2, call("load"))[0]:
        assert {type(failure) for failure in failures.values()} == {DamagedCheckpointError}
        for failure in failures.values():
            assert "Step 1 is damaged in tensor" in str(failure)
            assert shard.rpartition("/")[2] in str(failure)


def test_ranks_that_disagree_on_the_step_neither_save_nor_load(job):
    _, _, loaded, saved = job.run(
        2, call("save", 1), call("save", 2), call("load_own_step", 1, 2), call("save_own_step", 3, 4)
    )
    assert "different saves, of steps [1, 2]" in str(failure_of(loaded))
    assert failure_of(saved).errno == errno.ECANCELED
    assert job.manager.steps() == [1, 2]


def test_what_could_not_be_loaded_whole_is_not_committed(job):
    apart, partial, clashing = job.run(
        2,
        call("save", 1, use_collectives=False),
        call("save_own_part", 1),
        call("save_clashing_names", 1),
    )
    assert all("use_collectives=True" in str(failures[0]) for failures in apart)
    assert all("only part of 'w'" in str(failures[0]) for failures in partial)
    assert "'w@2+0'" in str(failure_of(clashing))
    assert job.keys() == []


def test_dcps_own_storage_works_through_a_url(job, minio):
    loaded, expected = job.run(2, call("round_trip_by_url", 1), call("expected", 1))
    assert loaded == expected
    names = [key.rpartition("/")[2] for key in minio.keys(job.prefix) if not key.endswith("/")]
    assert names == [".metadata", "__0_0.distcp", "__1_0.distcp"]
