"""Which names are legal."""

import re

from tools.gcs_fake.messages import invalid, required


def check_bucket_name(name: str) -> None:
    shaped = re.fullmatch(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]", name)
    if not shaped or name.startswith("goog") or not all(0 < len(part) < 64 for part in name.split(".")):
        raise invalid(f"Invalid bucket name: '{name}'")


def check_object_name(name: object) -> None:
    if not name:
        raise required("name")
    if not isinstance(name, str) or re.search("[\r\n\ud800-\udfff]", name):
        raise invalid(f"Disallowed unicode characters present in object name {name!r}")
    if name in (".", "..") or name.startswith(".well-known/acme-challenge/"):
        raise invalid(f"The object name '{name}' is reserved.")
    if len(name.encode()) > 1024:
        raise invalid("An object name is at most 1024 bytes long.")


def parent_folders(name: str) -> list[str]:
    """Outermost first. A name that ends in a slash is among its own."""
    return [name[: slash.end()] for slash in re.finditer("/", name)]
