import subprocess
import sys

import pytest


@pytest.mark.full
def test_a_job_that_is_killed_at_random_loses_nothing():
    command = [sys.executable, "-m", "tools.kills", "--store", "file", "--kills", "30"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "kills=30," in result.stdout
