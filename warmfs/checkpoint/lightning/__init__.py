"""Checkpoints for PyTorch Lightning, as `lightning` or `pytorch_lightning`. Importing this imports them.

plugin  the `CheckpointIO` plug-in, and the callback that installs it
saves   checkpoints that go by a path, saved and removed in order
replay  the random state and the data order of a run, for its resume
"""

from warmfs.checkpoint.lightning.plugin import WarmCallback, WarmCheckpointIO, open_checkpoint

__all__ = ["WarmCallback", "WarmCheckpointIO", "open_checkpoint"]
