"""A real Lightning `Trainer` is killed, and resumes on a fresh machine. An epoch has four batches."""

import threading
from pathlib import Path

import pytest

from tests.helpers import WAIT
from tools import fault_proxy as faults

pytestmark = pytest.mark.full

TOP_TWO = {"monitor": "score", "save_top_k": 2}  # The scores of the epochs are 3, 1, 2, 0 and 5.
PLATEAU = {"validates": True, "plateau": {"interval": "epoch"}}
BY_STEPS = {"validates": True, "plateau": {"interval": "step", "frequency": 2}}
REFUSAL = faults.error(403, "AccessDenied")


def every(count, **more):
    return {"savers": [{"every_n_train_steps": count}], **more}


RESUMES = {
    "by default": ((7, "SIGKILL"), 5, {}),
    "the other package": ((7, "SIGKILL"), 5, {"package": "pytorch_lightning", "validates": True}),
    "after validation": ((7, "SIGKILL"), 7, {"validates": True, "val_check_interval": 2}),
    "in the first epoch": ((4, "SIGKILL"), 4, every(3, validates=True)),
    "with workers": ((8, "SIGKILL"), 7, every(3, loader={"num_workers": 1}, epochs=2)),
    "with a generator": ((8, "SIGKILL"), 7, every(3, loader={"has_generator": True})),
    "a stateful loader": ((8, "SIGKILL"), 7, every(3, loader={"is_stateful": True})),
    "a stateful loader at its end": ((7, "SIGKILL"), 5, {"loader": {"is_stateful": True}}),
    "at the last batch": ((7, "SIGKILL"), 5, every(4)),
    "before a validation": ((8, "SIGKILL"), 7, every(2, val_check_interval=2) | BY_STEPS),
    "before the epoch's validation": ((7, "SIGKILL"), 5, every(4) | PLATEAU),
    "mid-epoch with max_steps": ((8, "SIGKILL"), 7, every(3, max_steps=11)),
    "with max_steps": ((7, "SIGKILL"), 5, {"max_steps": 11}),
    "preempted": ((6, "SIGTERM"), 7, {}),
    "preempted before validation": ((4, "SIGTERM"), 5, PLATEAU),
    "a plateau after the epoch": ((10, "SIGKILL"), 9, PLATEAU | {"epochs": 4}),
    "a plateau after a validation": ((10, "SIGKILL"), 9, PLATEAU | {"val_check_interval": 2}),
    "a plateau after the last batch": ((10, "SIGKILL"), 9, every(4, plateau={"monitor": "steps"})),
    "a plateau in the resumed epoch": ((8, "SIGKILL"), 7, every(3) | PLATEAU),
    "preempted in an accumulation": ((3, "SIGTERM"), 7, every(1, accumulate_grad_batches=2)),
    "preempted with its workers": ((5, "group"), 6, {"loader": {"num_workers": 1}, "epochs": 2}),
    "two ranks": ((7, "SIGKILL"), 5, {"count": 2}),
    "one of two ranks preempted": ((6, "SIGTERM"), 7, {"count": 2}),
    'ckpt_path="last"': ((7, "SIGKILL"), 5, {"savers": [{"save_last": True}], "fit": {"ckpt_path": "last"}}),
}


@pytest.mark.parametrize(("fate", "first", "how"), RESUMES.values(), ids=RESUMES)
def test_the_losses_equal_those_of_an_unbroken_run(jobs, fate, first, how):
    resumed = jobs.assert_resumes("lightning", fate, first, **how)
    assert [path.name for path in resumed.folder.rglob("*.ckpt") if path.is_file()] == ["final.ckpt"]
    assert "preempted.ckpt" not in jobs.names()


def test_every_model_checkpoint_keeps_its_own_across_machines(jobs):
    savers = [
        TOP_TWO | {"filename": "best", "save_last": "link"},
        {
            "dirpath": "some/periodic",
            "every_n_train_steps": 4,
            "filename": "{step}",
            "save_weights_only": True,
        },
    ]
    jobs.run("lightning", fate=(10, "SIGKILL"), savers=savers, epochs=5)
    notes = jobs.run("lightning", savers=savers, epochs=5, loads_best=True).notes[0]
    assert (next(iter(notes)), notes["best"]) == (9, ["/best.ckpt", 0.04, True])
    assert "kind=<class 'torch.optim.adam.Adam'>" in notes["refusal"]
    saved = jobs.manager("/best.ckpt").restore()
    assert saved["hyper_parameters"] == {"rate": 0.04, "folder": Path("a")}
    assert not any(isinstance(each, bytes) for each in saved.values())
    steps = {name: jobs.manager(f"/{name}").steps() for name in jobs.names() if name != "periodic"}
    assert steps == {"best.ckpt": [16], "best-v1.ckpt": [8], "last.ckpt": [16]}
    assert "step=20.ckpt" in jobs.names("/periodic")


def test_training_goes_on_while_two_saves_of_a_step_upload_and_a_kill_loses_neither_predecessor(jobs):
    killed = threading.Event()

    def hold(request, forward):
        killed.wait(WAIT)
        return REFUSAL(request, forward)

    savers = [{"save_last": True}]
    jobs.run("lightning", savers=savers, epochs=1)
    jobs.proxy.spoil(hold, method="PUT", when=lambda request: request.path.endswith(".safetensors"))
    assert list(jobs.run("lightning", fate=(12, "SIGKILL at once"), savers=savers).notes[0]) == [
        *range(5, 12)
    ]
    killed.set()
    jobs.proxy.reset()
    assert [jobs.manager(f"/{name}").steps() for name in jobs.names()] == [[4], [], [4]]
    assert next(iter(jobs.run("lightning", savers=savers).notes[0])) == 5
    assert jobs.names() == ["epoch=2-step=12.ckpt", "last.ckpt"]


def test_a_failure_of_the_last_save_is_raised_and_removes_nothing(jobs):
    jobs.proxy.spoil(REFUSAL, method="PUT", when=lambda request: "step-00000008" in request.path)
    assert "PermissionError" in jobs.run("lightning", status=1, epochs=2).log
    assert jobs.manager("/epoch=0-step=4.ckpt").steps() == [4]


def test_what_follows_a_failed_save_waits_until_that_failure_can_be_raised(tmp_path, monkeypatch):
    from warmfs.checkpoint import background
    from warmfs.checkpoint.lightning import saves

    def fail(_):
        is_queued.wait(WAIT)
        raise PermissionError

    named, is_queued, had_ended = saves.NamedCheckpoints({}, False), threading.Event(), []
    monkeypatch.setattr(saves, "_move_file_aside", fail)
    monkeypatch.setattr(background.logger, "error", lambda *_: had_ended.append(save.is_open))
    named.save(tmp_path / "new.ckpt", 1, {}, {})
    save = named._last_task
    named.remove(tmp_path / "old.ckpt")
    is_queued.set()
    with pytest.raises(PermissionError):
        named.close()
    assert had_ended == [False]


def test_a_run_of_ordinary_files_is_taken_over(jobs):
    savers = [{"dirpath": jobs.url, "save_last": True, "save_top_k": 1}]
    jobs.run("lightning", url=None, savers=savers, epochs=1)
    jobs.fs.rm_file(f"{jobs.url}/epoch=0-step=4.ckpt")
    assert "UnpicklingError" in jobs.run("lightning", status=1, savers=savers).log  # It never starts afresh.
    fit = {"ckpt_path": f"{jobs.url}/last.ckpt", "weights_only": False}
    assert next(iter(jobs.run("lightning", savers=savers, epochs=2, fit=fit).notes[0])) == 5
    assert jobs.names() == ["epoch=1-step=8.ckpt", "last.ckpt"]
    assert jobs.manager("/last.ckpt").steps() == [8]


def test_a_ckpt_path_wins_over_the_latest(jobs):
    savers = [{"save_top_k": -1, "filename": "{epoch}"}]
    jobs.run("lightning", savers=savers, epochs=2)
    outcome = jobs.run("lightning", savers=savers, epochs=2, fit={"ckpt_path": f"{jobs.url}/epoch=0.ckpt"})
    assert next(iter(outcome.notes[0])) == 5
    assert jobs.names() == ["epoch=0.ckpt", "epoch=1-v1.ckpt", "epoch=1.ckpt"]


def test_a_copy_of_a_run_goes_on_by_itself_and_no_resume_touches_the_original(jobs):
    how = {"savers": [{"filename": "{epoch}"}, TOP_TWO | {"filename": "best{epoch}"}]}
    jobs.run("lightning", url=f"{jobs.url}/a", epochs=2, **how)
    before = jobs.fs.find(f"{jobs.url}/a")
    jobs.fs.copy(f"{jobs.url}/a/", f"{jobs.url}/b/", recursive=True)
    assert next(iter(jobs.run("lightning", url=f"{jobs.url}/b", **how).notes[0])) == 9
    assert jobs.names("/b") == ["bestepoch=1.ckpt", "bestepoch=2.ckpt", "epoch=2.ckpt"]
    jobs.run("lightning", url=f"{jobs.url}/c", fit={"ckpt_path": f"{jobs.url}/a/epoch=1.ckpt"}, **how)
    assert jobs.fs.find(f"{jobs.url}/a") == before


def test_a_damaged_latest_is_an_error_unless_another_is_named(jobs):
    how = {"savers": [{"save_top_k": -1, "filename": "{epoch}"}], "epochs": 2}
    jobs.run("lightning", **how)
    jobs.fs.pipe_file(f"{jobs.url}/epoch=1.ckpt/step-00000008/manifest.json", b"{")
    assert "DamagedCheckpointError" in jobs.run("lightning", status=1, **how).log
    assert 5 in jobs.run("lightning", fit={"ckpt_path": f"{jobs.url}/epoch=0.ckpt"}, **how).notes[0]


def test_the_plug_in_alone_on_a_local_disk(jobs, tmp_path):
    how = {"url": str(tmp_path), "alone": True, "savers": [{"dirpath": str(tmp_path), "save_last": "link"}]}
    jobs.run("lightning", fate=(6, "SIGKILL"), **how)
    notes = jobs.run("lightning", fit={"ckpt_path": "last"}, loads_best=True, **how).notes[0]
    assert (next(iter(notes)), notes["best"]) == (5, ["/epoch=2-step=12.ckpt", 0.04, True])
    assert [path.name for path in tmp_path.glob("epoch*")] == ["epoch=2-step=12.ckpt"]


def test_the_plug_in_alone_never_starts_anew_over_a_run(jobs):
    how = {"alone": True, "savers": [{"dirpath": jobs.url, "save_last": True}], "epochs": 1}
    how |= {"options": {"endpoint_url": jobs.proxy.url}}  # Which the local final.ckpt must not get.
    jobs.run("lightning", **how)
    assert "Training has begun anew" in jobs.run("lightning", status=1, fit={"ckpt_path": "last"}, **how).log
    assert jobs.names() == ["epoch=0-step=4.ckpt", "last.ckpt"]
    assert "callbacks=[WarmCallback(url)]" in jobs.run("plug_in_with_url", status=1).log


def test_options_reach_every_request(jobs):
    how = {"savers": [TOP_TWO | {"filename": "best"}], "options": {"endpoint_url": jobs.proxy.url}}
    how |= {"variables": {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}}
    jobs.run("lightning", fate=(6, "SIGKILL"), **how)
    notes = jobs.run("lightning", loads_best=True, **how).notes[0]
    assert (next(iter(notes)), notes["best"]) == (5, ["/best-v1.ckpt", 0.04, True])


def test_a_run_of_weights_alone_does_not_restart_in_silence(jobs):
    how = {"savers": [{"save_weights_only": True}], "epochs": 1}
    jobs.run("lightning", **how)
    assert "they hold only weights" in jobs.run("lightning", **how).log


def test_a_sharded_strategy_is_refused(jobs):
    assert "bypasses checkpoint plug-ins" in jobs.run("lightning", 2, status=1, is_sharded=True).log


def test_fabric(jobs):
    assert jobs.run("fabric").notes[0]["loaded"] == [1, True]
