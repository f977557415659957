"""Models in and out, as the safetensors files and folders that other libraries read and write.

load     `load_safetensors`, which reads anyone's model by parallel ranges
slices   the part of each tensor that a rank wants, and the bytes that hold it
save     `save_safetensors`, for a module or a state dict
export   the same for a step, which is streamed and never held whole
weights  what those two share: names without wrappers, tied weights, and the config
write    laying a model's files down in a folder, so that it never loads half replaced
folders  the names of a model's files, and its index
header   a file's header, its types and its limits
"""

from warmfs.checkpoint.safetensors.load import load_safetensors
from warmfs.checkpoint.safetensors.save import save_safetensors

__all__ = ["load_safetensors", "save_safetensors"]
