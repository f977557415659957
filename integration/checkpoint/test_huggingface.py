"""A real `Trainer` is killed, and resumes on a machine with an empty output_dir. An epoch has four steps."""

import json

import pytest

from tools import fault_proxy as faults

pytestmark = pytest.mark.full

BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "metric_for_best_model": "score"}
BY_EPOCH = {"save_strategy": "epoch", "eval_strategy": "epoch"}


def local(outcome):
    return sorted(path.name for path in (outcome.folder / "out").iterdir())


def test_a_killed_run_resumes_mid_epoch(jobs):
    resumed = jobs.assert_resumes("huggingface", (8, "SIGKILL"), 7)
    manager = jobs.manager()
    assert (manager.steps(), local(resumed)) == ([3, 6, 9, 12], ["checkpoint-12"])
    assert manager.metrics()["loss"] == resumed.notes[0][12][0]
    assert json.loads(manager.metadata()["config.json"])["model_type"] == "gpt2"
    assert "generation_config.json" in manager.metadata()
    assert "transformer.wte.weight" in manager.restore(only="model")["model"]


def test_the_best_step_outlasts_the_machine_and_the_limit(jobs):
    how = BEST | {"load_best_model_at_end": True, "save_total_limit": 2}
    resumed = jobs.assert_resumes("huggingface", (10, "SIGKILL"), 9, **how)
    assert (jobs.manager().steps(), local(resumed)) == ([4, 12], ["checkpoint-12", "checkpoint-4"])


@pytest.mark.parametrize(
    ("fate", "first", "how"),
    [
        ((5, "SIGTERM"), 6, {}),
        ((4, "SIGTERM"), 5, BY_EPOCH),
        ((6, "SIGTERM"), 8, BEST | {"save_strategy": "best", "eval_steps": 3}),
    ],
    ids=["steps", "end of an epoch", "best"],
)
def test_a_preempted_run_loses_no_step(jobs, fate, first, how):
    jobs.assert_resumes("huggingface", fate, first, **how)


@pytest.mark.parametrize(("fate", "first"), [((8, "SIGKILL"), 7), ((5, "SIGTERM"), 6)], ids=["kill", "term"])
def test_two_ranks_resume_with_their_own_random_states(jobs, fate, first):
    """In the first case they do not share a disk."""
    output_dir = "out{rank}" if fate[1] == "SIGKILL" else "out"
    jobs.assert_resumes("huggingface", fate, first, 2, output_dir=output_dir, ddp_backend="gloo")


def test_the_callback_names_the_folder_to_resume_from_and_insists(jobs):
    jobs.run("huggingface", fate=(2, "SIGTERM"), way="callback")
    assert "has step 2. Resume with" in jobs.run("huggingface", status=1, way="forgetful").log
    assert "huggingface.train(trainer, url)" in jobs.run("huggingface", status=1, way="late").log
    for step, way in enumerate(["callback", "True", "both"], 3):
        assert next(iter(jobs.run("huggingface", way=way, max_steps=step).notes[0])) == step


def test_a_failure_of_the_last_save_is_raised(jobs):
    jobs.proxy.spoil(faults.error(403, "AccessDenied"), method="PUT", when=lambda each: "00004" in each.path)
    assert "PermissionError" in jobs.run("huggingface", status=1, max_steps=4).log
    assert jobs.manager().steps() == [3]


@pytest.mark.parametrize(
    ("output_dir", "way"),
    [("s3://b/run", "train"), ("warm+s3:/b/run", "callback"), ("./gs:/b/a/run/", "callback")],
)
def test_a_url_as_output_dir_is_caught(jobs, output_dir, way):
    outcome = jobs.run("huggingface", status=1, output_dir=output_dir, way=way)
    assert "output_dir is the URL" in outcome.log
    assert [path for path in outcome.folder.iterdir() if path.is_dir()] == []


def test_a_sharded_model_is_refused(jobs):
    log = jobs.run("huggingface", status=1, variables={"ACCELERATE_USE_FSDP": "true"}).log
    assert "only if each rank has the whole model" in log
