"""A server's words without our secrets, which it may repeat to show what was wrong with a request."""

import re
from collections.abc import Iterable
from urllib.parse import quote

from warmfs.stores.http.refusals import one_line

_SHORTEST_SECRET = 8  # An emulator's token may be one letter.
_FIELDS = "assertion|password|secret|sig|signature|token|upload_id"
# An address that is quoted inside another has its equals signs escaped.
_NAMED_SECRET = re.compile(rf"((?:{_FIELDS})(?:=|%(?:25)*3D))[^&\s]+|(Bearer )\S{{16,}}", re.IGNORECASE)


def without_secrets(text: str, secrets: Iterable[str] = ()) -> str:
    """One line. Besides `secrets`, it lacks whatever a query, a form or a header would name as one."""
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            for spelling in (secret, quote(secret), quote(secret, safe="")):
                text = text.replace(spelling, "...")
    return one_line(_NAMED_SECRET.sub(r"\1\2...", text))
