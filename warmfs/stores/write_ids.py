"""The random id in an object's metadata, which tells a write whose reply was lost from a rival's.

An append keeps the old object's ids after its own, since their bytes are still there. The oldest always
stays, and so do the latest ones.
"""

import hashlib
import secrets

from warmfs.stores.base import IfVersion, WriteSpec

WRITE_ID = "warmfs-write-id"

_MOST_IDS = 16  # They count against the size that a service allows for metadata.


def id_of(stored: object, version: object) -> str:
    """An object without an id goes by its version, so that an append to it can be told from a replacement."""
    if stored and isinstance(stored, str):
        return stored
    return hashlib.blake2s(str(version).encode(), digest_size=4).hexdigest()


def write_id_for(spec: WriteSpec, stored: object) -> str:
    """`stored` is the id in the metadata of `spec.base`."""
    if spec.base is not None and isinstance(spec.condition, IfVersion):
        return new_write_id(id_of(stored, spec.condition.version))
    return new_write_id()


def new_write_id(appended_to: str = "") -> str:
    ids = [secrets.token_urlsafe(6), *_parts_of(appended_to)]
    del ids[_MOST_IDS - 1 : -1]
    return ".".join(ids)


def holds_write(found: object, write_id: object) -> bool | None:
    """Whether that write has landed, by the id `found` on the object.

    None if too many appends have followed, or if the object that was appended to has been replaced.
    """
    theirs, ours = _parts_of(found), _parts_of(write_id)
    if ours and ours[0] in theirs:
        return True
    if len(ours) < 2:  # It would be the oldest id, which always stays.
        return False
    is_replaced = theirs[-1:] != ours[-1:]
    may_have_dropped_it = len(theirs) >= _MOST_IDS and set(ours).isdisjoint(theirs[:-1])
    return None if is_replaced or may_have_dropped_it else False


def _parts_of(write_id: object) -> list[str]:
    return write_id.split(".") if write_id and isinstance(write_id, str) else []
