import re
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "local", [False, pytest.param(True, marks=pytest.mark.full)], ids=["embedded server", "given URL"]
)
def test_the_example_trains_is_interrupted_and_resumes(request, tmp_path, local):
    command = [sys.executable, "-m", "examples.train", *([f"file://{tmp_path}"] if local else [])]
    output = subprocess.run(
        command, cwd=request.config.rootpath, capture_output=True, text=True, check=True
    ).stdout
    epochs = re.findall(r"Epoch (\d): (cold|warm).*accuracy (\S+)", output)
    assert [number + state for number, state, _ in epochs] == [
        "1cold",
        "2warm",
        "3warm",
        "3warm",
        "4warm",
        "5warm",
    ]
    assert epochs[2] == epochs[3]
    assert float(epochs[-1][2]) > 0.9
    assert "Resuming after epoch 2" in output
    assert "Checkpoints kept: [4, 5]" in output
    assert "hits" in output
    assert list(tmp_path.iterdir()) == []
