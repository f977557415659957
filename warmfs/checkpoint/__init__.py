"""Checkpoints that are atomic, saved in the background, incremental, and sharded across ranks.

manager       `CheckpointManager`, which checks its arguments and calls the modules below
background    the order of a manager's saves: blocking, in the background, and from signal handlers
staging       the copy of the arrays that a background save works on
save          packing tensors into shards, uploading or copying those, and the commit protocol
restore       rebuilding a state, in new arrays or in the user's own
fetch         reading checked blocks of shards straight into arrays
manifest      the stored format
run/          the folder of a run, and retention
state/        taking a user's state apart, and putting it together again
arrays/       an adapter for each of NumPy, PyTorch and JAX
safetensors/  models in and out: `load_safetensors`, `save_safetensors`, and exporting a step
dcp           the adapter for `torch.distributed.checkpoint`
lightning/    the plug-in and the callback for PyTorch Lightning
huggingface   the callback for the `Trainer` of transformers
processes     saving and restoring on all the processes of a JAX job
preemption    saving after SIGTERM, at the end of a step that all ranks agree on
ranks         small exchanges between the ranks of a job
admin         what the `warmfs checkpoint` command calls
logs          the lines that are logged at INFO
errors        the errors, and the checks of untrusted JSON
"""

from warmfs.errors import needing_extra

with needing_extra("warmfs.checkpoint", "checkpoint"):
    from warmfs.checkpoint.errors import DamagedCheckpointError
    from warmfs.checkpoint.manager import CheckpointManager
    from warmfs.checkpoint.safetensors import load_safetensors, save_safetensors
    from warmfs.checkpoint.state.codecs import register_type

__all__ = [
    "CheckpointManager",
    "DamagedCheckpointError",
    "load_safetensors",
    "register_type",
    "save_safetensors",
]
