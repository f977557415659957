"""The random id in an object's metadata, which tells a write whose reply was lost from a rival's.

An append puts its own id before the latest ones of the old object, since their bytes are still there.
"""

import secrets

WRITE_ID = "warmfs-write-id"

_MOST_IDS = 4  # They count against the size that a service allows for metadata.


def new_write_id(appended_to: object = None) -> str:
    """`appended_to` is the old object's id, if it has one."""
    return ".".join([secrets.token_urlsafe(6), *_parts_of(appended_to)][:_MOST_IDS])


def holds_write(found: object, write_id: object) -> bool | None:
    """Whether an object with the id `found` holds that write. None if too many appends have followed."""
    theirs, ours = _parts_of(found), _parts_of(write_id)
    if ours and ours[0] in theirs:
        return True
    return None if len(theirs) >= _MOST_IDS and set(ours).isdisjoint(theirs) else False


def _parts_of(write_id: object) -> list[str]:
    return write_id.split(".") if write_id and isinstance(write_id, str) else []
