"""The short form of `python -m tools.processes`. Each trial checks itself; its times are not judged here."""

import json
import subprocess
import sys

import pytest

from integration.conftest import on_server

STORES = {"gcs": "gs", "minio": "s3", "azurite": "az"}


@pytest.fixture
def run_trial(request, tmp_path):
    def run(trial, count, server="gcs"):
        words = [trial, STORES[server], request.getfixturevalue(server).endpoint, tmp_path, count, 0]
        command = [sys.executable, "-m", "tools.processes.trial", *map(str, words)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def test_children_forked_under_load_use_what_they_inherit(run_trial):
    assert run_trial("forks", 3)["children"] == 3


def test_threads_and_descriptors_return_to_their_baseline(run_trial):
    assert run_trial("opens", 60)["count"] == 60


@pytest.mark.parametrize("server", [on_server(name) for name in STORES])
def test_ctrl_c_ends_an_upload_to_a_stalled_server_and_leaves_nothing(run_trial, server):
    assert run_trial("uploads", 2, server)["signals"] == 2
