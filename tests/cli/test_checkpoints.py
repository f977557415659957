import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from warmfs.checkpoint import CheckpointManager, load_safetensors, save

LOSSES = {10: 0.9, 20: 0.2, 30: 0.5, 40: math.nan, 50: 0.3}
RANKS = Path(__file__).parent.parent / "checkpoint/format-1/ranks"


@pytest.fixture
def run(cli):
    manager = CheckpointManager("run")
    for step, loss in LOSSES.items():
        manager.save(step, {"weight": np.full((2, 3), step, "float32")}, metrics={"loss": loss})
    return manager


def shard_of(step):
    (path,) = Path(f"run/step-{step:08}").glob("*.safetensors")
    return path


def test_list(cli, run):
    os.utime("run/step-00000010/manifest.json", (0, 0))
    listed, size = cli("checkpoint", "list", "run/", "--json").json, shard_of(10).stat().st_size
    first = {"step": 10, "saved": "1970-01-01T00:00:00Z", "size": size}
    assert listed[0] == first | {"metrics": {"loss": 0.9}, "metadata": {}}
    assert [(each["step"], each["metrics"]["loss"]) for each in listed] == [*(LOSSES | {40: None}).items()]
    row = f"10 1970-01-01T00:00:00Z {size} B loss=0.9"
    assert [" ".join(line.split()) for line in cli("checkpoint", "list", "run").lines[:2]] == [
        "STEP SAVED SIZE METRICS",
        row,
    ]
    assert cli("checkpoint", "list", "run/step-00000010", "--json").json == listed[:1]


def test_a_damaged_manifest_does_not_hide_the_other_steps(cli, run):
    Path("run/step-00000020/manifest.json").write_text("{")
    result = cli.run("checkpoint", "list", "run", "--json")
    assert (result.status, [each["step"] for each in result.json]) == (1, [10, 30, 40, 50])
    assert "step 20" in result.errors[0]


def test_a_folder_without_steps(cli):
    assert cli("checkpoint", "list", ".", "--json").json == []
    assert "No such file" in cli.fails(1, "checkpoint", "list", "missing")
    for command in (["show"], ["verify"], ["verify", "--all"], ["prune", "--keep-last", "1"]):
        assert "There is no checkpoint" in cli.fails(1, "checkpoint", *command, ".")


def test_show(cli, url):
    state = {
        "model": {"weight": np.zeros((16, 32), "float32"), "\x1b[2J": np.zeros(3, "int8")},
        "moments": [np.zeros((), "float64")],
        "random": list(range(625)),
        "note": "\u202ehi",
        "huge": 10**5000,
    }
    CheckpointManager(url).save(1, state, metrics={"\x07": 1})
    CheckpointManager(url).save(2, {})
    lines = cli("checkpoint", "show", url, "--step", 1).lines
    assert lines[0].endswith(r"\x07=1")
    assert lines[2:] == [
        r"model                            2.0 KiB",
        r"  weight   float32  [16, 32]     2.0 KiB",
        r"  \x1b[2J  int8     [3]              3 B",
        r"moments                              8 B",
        r"  0        float64  []               8 B",
        r"random     list     625 items",
        r"note       str      '\u202ehi'",
        r"huge       int      16,610 bits",
    ]
    assert cli("checkpoint", "show", url, "--step", 1, "--json").json["tensors"] == [
        {"path": ["model", "weight"], "dtype": "float32", "shape": [16, 32], "size": 2048},
        {"path": ["model", "\x1b[2J"], "dtype": "int8", "shape": [3], "size": 3},
        {"path": ["moments", 0], "dtype": "float64", "shape": [], "size": 8},
    ]
    assert cli("checkpoint", "show", url).lines[0].startswith("Step 2,")
    assert "no checkpoint of step 3" in cli.fails(1, "checkpoint", "show", url, "--step", 3)


def test_metadata_is_shown_as_text(cli, url):
    CheckpointManager(url).save(1, 1, metadata=(texts := {"git": "abc", "\x1b[2J": "two\nlines"}))
    assert cli("checkpoint", "show", url).lines[1:4] == ["git: abc", r"\x1b[2J: two\nlines", ""]
    assert cli("checkpoint", "show", url, "--json").json["metadata"] == texts


def test_a_tensor_that_ranks_saved_shows_whole(cli):
    tensors = cli("checkpoint", "show", RANKS, "--json").json["tensors"]
    assert tensors[0] == {"path": ["model.weight"], "dtype": "float32", "shape": [3, 5], "size": 60}


def test_verify_finds_one_wrong_byte(cli, run):
    shard_of(20).write_bytes(shard_of(20).read_bytes()[:-1] + b"?")
    assert cli("checkpoint", "verify", "run").lines[0].startswith("Step 50 is sound: 1 tensor")
    assert "Step 20 is damaged in tensor 'weight'" in cli.fails(
        1, "checkpoint", "verify", "run", "--step", 20
    )
    result = cli.run("checkpoint", "verify", "run", "--all")
    assert (result.status, [line.split()[1] for line in result.lines]) == (1, ["10", "30", "40", "50"])


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("--keep-last 2", [40, 50]),
        ("--keep-every 20", [20, 40, 50]),
        ("--keep-best 1 --best-metric loss --best-mode min", [20, 50]),
        ("--keep-best 1 --best-metric loss --best-mode MAX --keep-last 2", [10, 40, 50]),
    ],
)
def test_prune(cli, run, flags, kept):
    planned = cli("checkpoint", "prune", "run", *flags.split(), "--dry-run").lines
    assert (len(planned), run.steps()) == (len(LOSSES) - len(kept), list(LOSSES))
    done = cli("checkpoint", "prune", "run", *flags.split()).lines
    assert done == [line.replace("Would delete", "Deleted") for line in planned]
    assert sorted(os.listdir("run")) == [f"step-{step:08}" for step in kept]
    assert cli("checkpoint", "prune", "run", *flags.split()).lines == ["Nothing to delete"]


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("", 2, "Say which steps stay"),
        ("--keep-last 0", 2, "--keep-last"),
        ("--keep-best 1", 2, "go together"),
        ("--keep-last 1 --best-metric loss", 2, "go together"),
        ("--keep-last 1 --best-mode max", 2, "needs --keep-best"),
        ("--keep-best 1 --best-metric loss", 2, "needs --best-mode"),
        ("--keep-best 1 --best-metric lsos --best-mode min", 1, "they have ['loss']"),
    ],
)
def test_prune_needs_a_sound_policy(cli, run, flags, status, cause):
    assert cause in cli.fails(status, "checkpoint", "prune", "run", *flags.split())
    assert run.steps() == list(LOSSES)


def test_prune_leaves_what_is_not_its_own_and_what_a_job_could_resume_from(cli, run):
    shutil.move("run/step-00000030", "elsewhere")
    os.symlink("../elsewhere", "run/step-00000030")
    CheckpointManager("run/other-run").save(1, {})
    os.unlink("run/step-00000020/manifest.json")  # As while it is being saved.
    spared = [shard_of(20), shard_of(30), Path("run/other-run/step-00000001/manifest.json")]
    for path in (Path("run/notes"), Path("run/step-00000010/notes")):
        path.touch()
        spared.append(path)
    shard_of(50).unlink()
    cli("checkpoint", "prune", "run", "--keep-last", 1)
    assert run.steps() == [30, 40, 50]
    assert all(path.exists() for path in spared)


def test_prune_in_the_middle_of_a_rewind_keeps_the_new_step(cli, run, monkeypatch):
    drop = save._drop

    def prune_first(*arguments, **named):
        cli("checkpoint", "prune", "run", "--keep-last", 1)
        drop(*arguments, **named)

    monkeypatch.setattr(save, "_drop", prune_first)
    run.save(45, {"rewound": True}, rewind=True)
    assert (run.steps(), run.restore()) == ([45], {"rewound": True})


def test_a_folder_without_steps_says_so(cli):
    assert cli("checkpoint", "list", ".").lines == ["No checkpoints"]
    assert cli("checkpoint", "list", ".", "--json").json == []


def test_export(cli, run, url):
    Path("mine.json").write_text('{"model_type": "toy", "dtype": "float32"}')
    result = cli("checkpoint", "export", "run", url, "--step", 20, "--dtype", "fp16", "--config", "mine.json")
    assert result.lines == [f"Exported step 20 to {url}: 1 tensor, 12 B, in 1 file"]
    assert load_safetensors(url)["weight"].tolist() == [[20] * 3] * 2
    assert cli("cat", f"{url}/config.json").json["dtype"] == "float16"
    result = cli.run("checkpoint", "export", RANKS, "out", "--only", "model")
    assert (result.status, len(result.errors)) == (0, 1)
    assert "has no config.json" in result.errors[0]
    assert load_safetensors("out")["weight"].shape == (3, 5)
    assert "no tensors under 'nothing'" in cli.fails(
        1, "checkpoint", "export", "run", "out", "--only", "nothing"
    )
