"""The random id in an object's metadata, which tells a write whose reply was lost from a rival's.

An append keeps the old object's ids after its own, since their bytes are still there. The oldest always
stays, and so do the latest ones.
"""

import secrets

WRITE_ID = "warmfs-write-id"

_MOST_IDS = 16  # They count against the size that a service allows for metadata.


def new_write_id(appended_to: object = None) -> str:
    """`appended_to` is the old object's id, if it has one."""
    ids = [secrets.token_urlsafe(6), *_parts_of(appended_to)]
    del ids[_MOST_IDS - 1 : -1]
    return ".".join(ids)


def holds_write(found: object, write_id: object) -> bool | None:
    """Whether an object with the id `found` holds that write. None if too many appends have followed."""
    theirs, ours = _parts_of(found), _parts_of(write_id)
    if ours and ours[0] in theirs:
        return True
    may_have_dropped_it = len(theirs) >= _MOST_IDS and len(ours) > 1 and theirs[-1] == ours[-1]
    return None if may_have_dropped_it and set(ours).isdisjoint(theirs[:-1]) else False


def _parts_of(write_id: object) -> list[str]:
    return write_id.split(".") if write_id and isinstance(write_id, str) else []
