"""Faults in what is stored, as the errors that users see."""

import errno

from warmfs.checkpoint.format.checks import Malformed
from warmfs.errors import Translating


class DamagedCheckpointError(OSError):
    """A manifest, a shard or a safetensors file is malformed, incomplete, or fails its checksum."""


def damaged(url: str, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(errno.EBADMSG, cause, url)


def if_malformed(url: str, subject: str) -> Translating:
    return Translating((Malformed,), lambda error: damaged(url, f"{subject} cannot be read: {error}"))
