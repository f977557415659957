"""Checkpoints that are atomic, saved in the background, incremental, and sharded across ranks.

manager      `CheckpointManager`, which checks its arguments and calls the modules below
background   the order of a manager's saves: blocking, in the background, and from signal handlers
snapshot     the copy of the arrays that a background save works on
processes    saving and restoring on all the processes of a JAX job
save         packing tensors into shards, uploading or copying those, and the commit protocol
retention    which steps are kept, and clearing what dead savers left
restore      rebuilding a state, in new arrays or in the user's own
fetch        reading checked blocks of shards straight into arrays
survey       what the folders of many steps hold, in few requests
run          the folder of a run: its listings, and finding a step
names        the names of steps, shards, attempts and notices
manifest     the stored format
tree         the nodes in which a manifest holds a state
limits       the limits on a manifest, which are counted before it is parsed
state        encoding a user's state, and finding what `only` names in a stored one
codecs       taking apart and rebuilding objects of the user's classes, and `register_type`
standard     the fixed table of classes that need no help from the user
template     what `into` or `like` holds, and whether it fits a stored state
decoder      the walk that rebuilds a stored state beside a template
destinations the memory, type and device that each stored array gets
arrays/      an adapter for each of NumPy, PyTorch and JAX
dcp          the adapter for `torch.distributed.checkpoint`
preemption   saving after SIGTERM, at the end of a step that all ranks agree on
ranks        small exchanges between the ranks of a job
huggingface  the callback for the `Trainer` of transformers
lightning    the plug-in and the callback for PyTorch Lightning
named        checkpoints that go by a path, as Lightning's do, saved and removed in order
replay       the random state and the data order of a Lightning run, for its resume
safetensors/ models in and out: `load_safetensors`, `save_safetensors`, and exporting a step
admin        what the `warmfs checkpoint` command calls
logs         the lines that are logged at INFO
errors       the errors, and the checks of untrusted JSON
"""

from warmfs.errors import needing_extra

with needing_extra("warmfs.checkpoint", "checkpoint"):
    from warmfs.checkpoint.codecs import register_type
    from warmfs.checkpoint.errors import DamagedCheckpointError
    from warmfs.checkpoint.manager import CheckpointManager
    from warmfs.checkpoint.safetensors import load_safetensors, save_safetensors

__all__ = [
    "CheckpointManager",
    "DamagedCheckpointError",
    "load_safetensors",
    "register_type",
    "save_safetensors",
]
