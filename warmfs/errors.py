"""Errors are the built-in `OSError` subclasses, with the URL as `filename`. Two add meaning:

OSError
 +- ObjectChangedError     the object is no longer the version that was being read or extended
 +- PermissionError
     +- CredentialsError   who is asking was refused, rather than what was asked

The functions at the end make text safe for a message, by taking out secrets and control characters.
"""

import contextlib
import errno
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import quote, unquote

logger = logging.getLogger("warmfs")

MISSING = (FileNotFoundError, NotADirectoryError)  # Either says that nothing has the name.
MAY_HAVE_LANDED = "It is unknown whether the write landed"  # In the message of an error that leaves it open.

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
_SHORTEST_SECRET = 8  # An emulator's token may be one letter.
_LONGER_THAN_A_WORD = 16  # In "Bearer authentication failed" nothing is secret.


class ObjectChangedError(OSError):
    """The object was replaced or deleted while it was being read, appended to or moved.

    An open file raises this when a read needs bytes of a version that the store no longer has. Open the file
    again to read the new version. `cat`, `cat_ranges` and `get` start over by themselves, and raise it only
    after two restarts.
    """


class CredentialsError(PermissionError):
    """Credentials are missing, expired or unknown to the store."""


def os_error(code: int, url: str, cause: str = "") -> OSError:
    """The built-in subclass for an `errno` code."""
    return OSError(code, printable(cause) or os.strerror(code), url)


def object_changed(url: str, cause: str = "") -> ObjectChangedError:
    cause = cause or "The object was replaced or deleted while in use; open it again"
    return ObjectChangedError(errno.ESTALE, cause, url)


def bad_credentials(url: str, cause: str) -> CredentialsError:
    return CredentialsError(errno.EACCES, printable(cause), url)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def is_refusal(error: BaseException) -> bool:
    """Whether the store knows who is asking, and withholds just this. Another request may be allowed."""
    return isinstance(error, PermissionError) and not isinstance(error, CredentialsError)


@contextlib.contextmanager
def needing_extra(service: str, extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        package = {"google": "google-auth", "azure": "azure-identity"}.get(package, package)
        raise ImportError(
            f"{service} needs {package}, which is not installed. Install warmfs[{extra}], which brings it."
        ) from error


class Translating:
    """A context that raises `translate(error)` in place of an error of those kinds.

    From Python 3.12, a generator that did so would leave a reference cycle through its callers' frames,
    and a file that they hold and never close would not be written until the next collection.
    """

    def __init__(self, kinds: tuple[type[Exception], ...], translate: Callable[[Any], OSError]) -> None:
        self._kinds = kinds
        self._translate = translate

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, self._kinds):
            raise self._translate(error) from None


def printable(text: str) -> str:
    """Without what could forge a line of a log or steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def shortened(typed: str) -> str:
    """A malformed URL, up to where a password, a query or a connection string may begin."""
    # A password may hold any separator.
    start: str = (_SCHEME if "@" in typed else _BEFORE_SETTINGS).findall(typed)[0]
    return start if start == typed else start + "..."


def without_secrets(text: str, known: Iterable[str] = (), sent: str = "") -> str:
    """Without the `known` secrets, those of the request `sent`, and whatever is labelled as one."""
    for secret in known:
        if len(secret) >= _SHORTEST_SECRET:
            for spelling in (secret, quote(secret), quote(secret, safe="")):
                text = text.replace(spelling, "...")
    return _SECRET_FIELD.sub(r"\1...", _without_secret_words(text[:_READ_LENGTH], sent))


def _without_secret_words(text: str, sent: str) -> str:
    """Drop each word that holds a labelled secret, or one of the request `sent`, even cut or escaped."""
    secrets = [secret for secret in _LABELLED_SECRET.findall(sent) if len(secret) >= _SHORTEST_SECRET]
    secrets += (secret for secret in _LABELLED_SECRET.findall(text) if len(secret) >= _LONGER_THAN_A_WORD)
    starts = {unquote(secret)[:_SHORTEST_SECRET] for secret in secrets}

    def kept(word: re.Match[str]) -> str:
        plain = unquote(unquote(word[0]))  # A URL inside a query is escaped twice.
        return "..." if any(start in plain for start in starts) else word[0]

    return re.sub(r"\S+", kept, text) if starts else text
