"""Small objects that are on disk alone, while `metadata_ttl` spares the lookup.

Such a hit waits for nothing, so it needs no coroutine, which would make it take half as long again. Whatever
is not found here is left to `lookup`.
"""

from warmfs.client.session import Session
from warmfs.options import KIB
from warmfs.runtime import signals
from warmfs.stores.base import Entry

_HELD_BYTES = 256 * KIB  # An open file keeps all of such an object.


def cat(session: Session, name: str) -> bytes | None:
    entry = _entry_of(session, name)
    return session.read_small_from_disk(entry) if entry else None


def hold(session: Session, name: str) -> tuple[Entry, bytes] | None:
    """What a `HeldReader` is made of."""
    entry = _entry_of(session, name)
    if not entry or entry.is_streamed or entry.size > _HELD_BYTES:
        return None
    content = session.read_small_from_disk(entry)
    return (entry, content) if content else None


def _entry_of(session: Session, name: str) -> Entry | None:
    if not session.options.metadata_ttl:
        return None
    if signals.are_handled() and signals.count_interrupted():  # The interrupted call may hold locks.
        return None
    if session.pool.newest(session.cache_name(name)):
        return None
    # Keeping a saved stat in memory costs a first hit about what it would save a second.
    return session.tree.trusted_stat(name, keep=False)
