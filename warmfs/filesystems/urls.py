"""URLs as users type them."""

import os
import re
from typing import Any

from fsspec.utils import stringify_path

from warmfs.paths import parse_url
from warmfs.redaction import shortened

# Taken for a local path, one of these would be read or written somewhere unintended.
_NEARLY_A_URL = re.compile(
    r"""[\s"']*(?:warm\+\w+|s3a?|gc?s|az|abfss?|https?|memory)(?::[/\\]|//)|warm::""", re.IGNORECASE
)


def split_scheme(path: Any) -> tuple[str, str]:
    """The scheme in lower case, or the empty string for a plain path, and the rest."""
    text = stringify_path(path)
    if not isinstance(text, str):
        raise TypeError(f"Expected a path or URL, not {type(text).__name__}")
    scheme, host, rest = parse_url(text)
    if scheme:
        return scheme.lower(), host + rest
    if _NEARLY_A_URL.match(text) or text.startswith("://"):
        raise ValueError(
            f"Malformed URL {shortened(text)!r}: expected scheme://bucket/key, with no spaces or "
            "quotes around it. (pathlib drops one of the two slashes; use warmfs.paths.join.)"
        )
    return "", text


def local_name(path: Any) -> str:
    """The absolute path of a local file, given as a path or a file URL."""
    scheme, rest = split_scheme(path)
    if scheme not in ("", "file", "local", "warm+file"):
        raise ValueError(f"Expected a local path, not a {scheme}:// URL; are the arguments swapped?")
    if not rest:
        raise ValueError("The local path is empty; use '.' for the current directory")
    return os.path.abspath(os.path.expanduser(rest)).replace(os.sep, "/").replace("//", "/")
