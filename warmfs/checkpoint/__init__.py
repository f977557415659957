"""Checkpoints that are atomic, saved in the background, incremental, and sharded across ranks."""

from warmfs.errors import needing_extra

with needing_extra("warmfs.checkpoint", "checkpoint"):
    from warmfs.checkpoint.errors import DamagedCheckpointError
    from warmfs.checkpoint.foreign import load_safetensors
    from warmfs.checkpoint.manager import CheckpointManager

__all__ = ["CheckpointManager", "DamagedCheckpointError", "load_safetensors"]
