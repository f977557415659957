"""Text from users and servers, made fit for a message."""

import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"(\W{0,9}[\w+]{0,20}:[/\\]+)?")
_BEFORE_SETTINGS = re.compile(r"[^?#=;]*.?")
_LABELLED_SECRET = re.compile(
    r"""(?: (?:\bsig|signature|upload_id|assertion|accountkey|password|secret|[_-]token)=
          | \bbearer[ ] | \bsharedkey[ ][\w-]+: | -(?:token|customer-key|encryption-key):[ ]?
          | //[^\s/:@]*:(?=[^\s/@]*@)
        ) ([^\s&;,"'<>]+)""",
    re.IGNORECASE | re.VERBOSE,
)
# An address that is quoted inside another has its equals signs escaped.
_SECRET_FIELD = re.compile(
    r"((?:assertion|password|secret|sig|signature|token|upload_id)(?:=|%(?:25)*3D))[^&\s]+", re.IGNORECASE
)
_READ_LENGTH = 8000  # Far more than a message shows, and little enough to search quickly.
_TELLING_LENGTH = 8  # An emulator's token may be one letter.
_LONGER_THAN_A_WORD = 16  # In "Bearer authentication failed" nothing is secret.


def shortened(typed: str) -> str:
    """A malformed URL, up to where a password, a query or a connection string may begin."""
    # A password may hold any separator.
    start: str = (_SCHEME if "@" in typed else _BEFORE_SETTINGS).findall(typed)[0]
    return start if start == typed else start + "..."


def without_secrets(text: str, known: Iterable[str] = (), sent: str = "") -> str:
    """Without the `known` secrets, those of the request `sent`, and whatever is labelled as one."""
    for secret in known:
        if len(secret) >= _TELLING_LENGTH:
            for spelling in (secret, quote(secret), quote(secret, safe="")):
                text = text.replace(spelling, "...")
    return _SECRET_FIELD.sub(r"\1...", _without_telling_words(text[:_READ_LENGTH], sent))


def _without_telling_words(text: str, sent: str) -> str:
    """Drop each word that holds a labelled secret, or one of the request `sent`, even cut or escaped."""
    secrets = [secret for secret in _LABELLED_SECRET.findall(sent) if len(secret) >= _TELLING_LENGTH]
    secrets += (secret for secret in _LABELLED_SECRET.findall(text) if len(secret) >= _LONGER_THAN_A_WORD)
    starts = {unquote(secret)[:_TELLING_LENGTH] for secret in secrets}

    def kept(word: re.Match[str]) -> str:
        plain = unquote(unquote(word[0]))  # A URL inside a query is escaped twice.
        return "..." if any(start in plain for start in starts) else word[0]

    return re.sub(r"\S+", kept, text) if starts else text


def printable(text: str) -> str:
    """Without what could forge a line of a log or steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
