"""Error replies, and the `OSError`s that they become.

Each service subclasses `ErrorReply` to say what its own mean. A final one travels up as `HttpError`, so that
a caller can act on those that it expects, and `as_os_errors` translates the rest for users.
"""

import errno
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from warmfs.errors import CredentialsError, Translating, object_changed, os_error, printable, without_secrets
from warmfs.transport.retries import Transient
from warmfs.transport.transport import sent_target

_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504, *range(520, 525)}  # The last are Cloudflare's, as on R2.
_SHOWN_LENGTH = 300
_ERRNO_BY_STATUS = {
    400: errno.EINVAL,
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    405: errno.ENOTSUP,
    407: errno.EACCES,
    410: errno.ENOENT,
    413: errno.EINVAL,
    422: errno.EINVAL,
    431: errno.EINVAL,
    501: errno.ENOTSUP,
    507: errno.ENOSPC,
}


class Response(NamedTuple):
    """A reply that has been read, or one part of a batch's."""

    status: int
    headers: Mapping[str, str]  # The names are in lower case.
    body: bytes


@dataclass(frozen=True)
class ErrorReply:
    """What a server has said of a failure. The defaults here are plain HTTP's."""

    status: int
    code: str = ""
    message: str = ""
    retry_after: str | None = None

    prefix: ClassVar[str] = ""  # What makes a URL of a name.

    @property
    def is_transient(self) -> bool:
        return self.status in _TRANSIENT_STATUSES

    @property
    def is_damaged(self) -> bool:
        """Whether the body that arrived did not match its checksum."""
        return False

    @property
    def is_failed_condition(self) -> bool:
        return self.status == 412

    @property
    def is_missing_object(self) -> bool:
        return self.status in (404, 410)

    @property
    def is_lost_race(self) -> bool:
        """Whether a conditional write failed because of what another writer did."""
        return self.is_failed_condition

    @property
    def is_unsupported(self) -> bool:
        return self.status == 501 or self.code == "NotImplemented"

    def __str__(self) -> str:
        return f"HTTP {self.status} {self.code}".strip() + (f" ({self.message})" if self.message else "")

    def to_exception(self) -> Exception:
        """What an attempt raises, by the rules that all services share."""
        if self.is_transient:
            is_throttled = self.status == 429 or self.code in ("SlowDown", "ServerBusy")
            return Transient(str(self), retry_after=self.retry_after, is_throttled=is_throttled)
        return Transient(str(self), attempts=5) if self.is_damaged else HttpError(self)

    def to_error(self, name: str) -> OSError:
        if self.is_missing_object:
            return os_error(errno.ENOENT, self.prefix + name)
        if self.is_failed_condition:
            return object_changed(self.prefix + name)
        return self.explain(name)

    def explain(self, name: str) -> OSError:
        """The error for what is neither a missing object nor a failed condition."""
        return self.error(name)

    def error(self, name: str, code: int | None = None, advice: str = "") -> OSError:
        code = code or _ERRNO_BY_STATUS.get(self.status, errno.EIO)
        return os_error(code, self.prefix + name, f"{self}; {advice}" if advice else str(self))

    def missing_bucket(self, name: str, kind: str = "bucket") -> OSError:
        bucket = name.partition("/")[0]
        advice = f"check its name and the endpoint, or create it with fs.mkdir({bucket!r})"
        return os_error(errno.ENOENT, self.prefix + name, f"The {kind} {bucket!r} does not exist; {advice}")


class HttpError(Exception):
    """A final error reply, for callers to whom some of those mean something else."""

    def __init__(self, reply: ErrorReply) -> None:
        super().__init__(reply)
        self.reply = reply


def as_os_errors(name: str, *, pinned: str | None = None) -> Translating:
    """Turn `HttpError` into what users see. `pinned` names an object of which one version was asked for."""

    def translate(error: HttpError) -> OSError:
        reply = error.reply
        if pinned and (reply.is_failed_condition or reply.is_missing_object):
            return object_changed(reply.prefix + pinned)
        return reply.to_error(name)

    return Translating((HttpError,), translate)


class ignoring:
    """Suppresses an `HttpError` with one of these statuses, or of which `when` is true.

    It is a class and not a generator for the reason given at `Translating`.
    """

    def __init__(self, *statuses: int, when: Callable[[Any], bool] | None = None) -> None:
        self._statuses = statuses
        self._when = when

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, HttpError):
            return False
        return error.reply.status in self._statuses or bool(self._when and self._when(error.reply))


def rejected_credentials(cause: str, attempts: int = 4) -> Transient:
    """For credentials that the next attempt will have renewed."""
    return Transient(cause, kind=CredentialsError, code=errno.EACCES, attempts=attempts)


def sanitized(text: str, secrets: Iterable[str] = ()) -> str:
    """A server's words, made safe for a log. It may repeat the request that this task has just sent."""
    hidden = without_secrets(text, secrets, sent_target.get())
    return printable(hidden)[:_SHOWN_LENGTH].strip()
