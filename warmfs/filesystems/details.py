from typing import Any

from warmfs.stores.base import Entry


def to_details(entry: Entry) -> dict[str, Any]:
    """An entry as fsspec's `info` gives it."""
    details = {"name": entry.name, "size": entry.size, "type": "directory" if entry.is_directory else "file"}
    if entry.mtime is not None:
        details["mtime"] = entry.mtime
    if entry.version:
        details["version"] = entry.version
    return details
