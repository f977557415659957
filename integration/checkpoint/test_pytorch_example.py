import re
import tempfile

import pytest

from warmfs.checkpoint import CheckpointManager

pytestmark = pytest.mark.full


@pytest.fixture
def example(monkeypatch):
    from examples import train_pytorch  # Not at the top: `make test` collects this file without PyTorch.

    monkeypatch.setattr(train_pytorch, "allow_cloud", lambda: None)  # The guards stay on in this process.
    return train_pytorch


def exactly(value):
    """In a form that == compares bit for bit."""
    if hasattr(value, "numpy"):
        return value.dtype, value.shape, value.numpy().tobytes()
    return {key: exactly(each) for key, each in value.items()} if isinstance(value, dict) else value


def test_an_interrupted_run_ends_bit_for_bit_as_an_uninterrupted_one(example, tmp_path):
    example.train(tmp_path / "straight")
    straight, broken = (CheckpointManager(tmp_path / name) for name in ("straight", "broken"))
    for interrupt_at, saved in [(10, None), (21, 20), (70, 60), (120, 100)]:
        with pytest.raises(KeyboardInterrupt):
            example.train(tmp_path / "broken", interrupt_at)
        assert broken.latest_step() == saved
    example.train(tmp_path / "broken")
    assert broken.steps() == straight.steps()
    assert broken.restore().keys() == {"model", "optimizer", "scheduler", "rng"}
    assert exactly(broken.restore()) == exactly(straight.restore()) != exactly(straight.restore(100))


@pytest.mark.parametrize("url", [None, "{}", "file://{}"], ids=["no URL", "a path", "a URL"])
def test_the_example_learns_resumes_and_leaves_nothing(example, tmp_path, monkeypatch, capsys, url):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    example.main(url and url.format(tmp_path))
    output = capsys.readouterr().out
    losses = {int(step): float(loss) for step, loss in re.findall(r"Step (\d+): loss (\S+)", output)}
    assert "Interrupted\nResuming after step 60\nStep 80:" in output
    assert losses[120] < losses[20] / 2
    assert f"Kept steps {sorted({100, 120, min(losses, key=losses.get)})}" in output
    assert str(tmp_path) in output
    assert list(tmp_path.glob("*warmfs-example*")) == list(tmp_path.glob("*/warmfs-example*")) == []
