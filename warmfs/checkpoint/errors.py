"""Faults in what is stored, as the errors that users see."""

import errno

from warmfs.checkpoint.format.checks import Malformed, Unreadable
from warmfs.errors import Translating


class DamagedCheckpointError(OSError):
    """A manifest, a shard or a safetensors file is malformed, incomplete, or fails its checksum."""


class UnreadableHereError(OSError):
    """Not damage: falling back past what only this installation cannot read would lose sound work."""


UNREADABLE = (DamagedCheckpointError, UnreadableHereError)


def damaged(url: str, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(errno.EBADMSG, cause, url)


def if_malformed(url: str, subject: str) -> Translating:
    def translate(error: Exception) -> OSError:
        cause = f"{subject} cannot be read: {error}"
        return (
            damaged(url, cause)
            if isinstance(error, Malformed)
            else UnreadableHereError(errno.ENOTSUP, cause, url)
        )

    return Translating((Malformed, Unreadable), translate)
