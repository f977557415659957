"""Sharded JAX arrays on simulated devices. The checks are in jax_jobs.py, as JAX does not survive forks."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.full


def run(devices, *commands):
    """For each process, its exit status and the results of its checks."""
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    program = [sys.executable, "-m", "integration.checkpoint.jax_jobs"]
    jobs = [
        subprocess.Popen([*program, *map(str, each)], env=variables, stdout=subprocess.PIPE, text=True)
        for each in commands
    ]
    try:
        outputs = [job.communicate(timeout=120)[0] for job in jobs]
    finally:
        for job in jobs:
            job.kill()
    found = [
        [json.loads(line[6:]) for line in each.splitlines() if line.startswith("check ")] for each in outputs
    ]
    failures = [outcome["failure"] for checks in found for _, outcome in checks if "failure" in outcome]
    assert not failures, "\n".join(failures)
    results = [{name: outcome["result"] for name, outcome in checks} for checks in found]
    return [job.returncode for job in jobs], results


def test_two_processes_are_killed_and_one_resumes_on_another_mesh(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    codes, (first, second) = run(2, *(["Together", tmp_path, port, index] for index in range(2)))
    assert codes == [0, -signal.SIGKILL]
    assert first["killed"] == [2, 3]
    assert first["unbroken"] == second["unbroken"]

    codes, (alone,) = run(4, ["Alone", tmp_path])
    assert codes == [0]
    # Another mesh adds up in another order.
    assert alone["resumed"] == pytest.approx({step: first["unbroken"][step] for step in "4567"}, rel=1e-5)
