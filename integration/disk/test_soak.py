import subprocess
import sys

import pytest


@pytest.mark.full
def test_readers_killed_at_random_leave_no_wrong_byte():
    command = [sys.executable, "-m", "tools.soak", "--kills", "30", "--seed", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "kills=30," in result.stdout
