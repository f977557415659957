"""The keys that sign S3's requests, kept at hand so that a request need not enter botocore.

botocore's sessions take longer to import than all of warmfs. Keys in the options or in variables outrank
every other source, so `providers` is imported only where there are none.
"""

import errno
import functools
import os
from typing import TYPE_CHECKING, Any, NamedTuple

from botocore.exceptions import BotoCoreError, ClientError, ConnectionError, HTTPClientError

from warmfs.errors import CredentialsError, bad_credentials
from warmfs.options import parse_text
from warmfs.runtime import forks
from warmfs.runtime.interpreter import RLock
from warmfs.runtime.parallel import SingleFlight, blocking
from warmfs.stores.s3.options import S3Options
from warmfs.stores.s3.settings import describe_keys, with_aws_settings
from warmfs.transport.retries import Transient

if TYPE_CHECKING:
    from warmfs.stores.s3.providers import Providers

_NO_CREDENTIALS = (
    "No AWS credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
    "or pass anon=True for a public bucket, or pass profile=, or key= and secret="
)
# A missing token file or program must not pass for a missing object.
_LOADING_ERRORS = (BotoCoreError, ClientError, LookupError, OSError, RuntimeError, ValueError)


class Keys(NamedTuple):
    id: str
    secret: str
    token: str | None

    def __repr__(self) -> str:
        return "Keys(...)"


class S3Credentials:
    """Finds keys when they are first needed, and again when they expire or are rejected."""

    def __init__(self, options: S3Options) -> None:
        self._options = options
        self._lock = RLock()  # Lets one thread at a time search for credentials.
        self._credentials: Any = None  # Keys, or botocore's that may expire.
        self._source: str | None = None  # Of those credentials; the settings may have changed since.
        self._method = ""  # botocore's name for that source.
        self._has_had_credentials = False
        self._keys: Keys | None = None  # Of those credentials.
        self._may_expire = False
        self._loading = SingleFlight()
        self.settings = with_aws_settings(options)
        if not (options.anon or _given_keys(options)):
            _load_providers()  # Not in the first request, which a signal handler's may interrupt.
        forks.reset_in_children(self)

    def keys_at_hand(self) -> Keys | None:
        return None if self._may_expire and self._needs_refresh() else self._keys

    async def keys(self, url: str) -> Keys | None:
        """None if the requests are anonymous."""
        while not self._options.anon:
            has_loaded = await self._loading.lead(lambda: blocking(self._load_keys, url))
            if keys := self._keys if has_loaded else self.keys_at_hand():
                return keys
        return None

    def presign(self, address: str, region: str, seconds: int, url: str) -> str:
        if self._options.anon:
            return address
        return self._providers().presign(address, self._current(url), region, seconds)

    def describe(self) -> str | None:
        if self._options.anon:
            return "anonymous"
        if self._credentials:
            return self._source
        given = _given_keys(self._options)
        return describe_keys(*given) if given else self._providers().describe()

    def origin(self) -> str:
        """Where the credentials come from. If they cannot be had, the first request says why."""
        if self._options.anon:
            return "none, by the option anon"
        try:
            return self._providers().origin(self._method) if self._search() else "none were found"
        except _LOADING_ERRORS:
            return "could not be loaded"

    def forget_credentials(self) -> None:
        """Search afresh next time: another program may have renewed the credentials file."""
        self._credentials = self._keys = None

    def after_fork(self) -> None:
        self._lock = RLock()
        if not isinstance(self._credentials, Keys):  # The others hold a lock and connections.
            self.forget_credentials()

    def _needs_refresh(self) -> bool:
        credentials = self._credentials
        return not hasattr(credentials, "refresh_needed") or bool(credentials.refresh_needed())

    def _load_keys(self, url: str) -> None:
        keys = self._current(url)
        self._may_expire, self._keys = not isinstance(self._credentials, Keys), keys

    def _providers(self) -> "Providers":
        return _load_providers()(self.settings)

    def _current(self, url: str) -> Keys:
        try:
            found = self._credentials or self._search()
            if found and not isinstance(found, Keys):
                found = found.get_frozen_credentials()
        except (ConnectionError, HTTPClientError) as error:
            cause = f"the credentials service is unreachable ({type(error).__name__})"
            attempts = None if self._has_had_credentials else 3
            raise Transient(cause, kind=CredentialsError, attempts=attempts) from None
        except _LOADING_ERRORS as error:
            self.forget_credentials()
            raise self._without_credentials(url, f"AWS credentials could not be loaded: {error}") from None
        if found is None:
            raise self._without_credentials(url, _NO_CREDENTIALS)
        self._has_had_credentials = True
        try:
            return Keys(*(part and parse_text(part) for part in found[:3]))
        except ValueError as error:
            raise bad_credentials(url, f"An AWS key or token is malformed: {error}") from None

    def _without_credentials(self, url: str, cause: str) -> Exception:
        """A source that has worked is more likely busy than wrong, as when many workers ask at once."""
        if self._has_had_credentials:
            return Transient(cause, kind=CredentialsError, code=errno.EACCES)
        return bad_credentials(url, cause)

    def _search(self) -> Any:
        with self._lock:
            found = self._credentials
            if found is None and (given := _given_keys(self._options)):
                self._source, self._method = describe_keys(*given), "explicit" if self._options.key else "env"
                found = given
            elif found is None:
                self._source, self._method, found = self._providers().search()
                found = Keys(*found) if isinstance(found, tuple) else found
            self._credentials = found
        return found


@functools.cache
def _load_providers() -> "type[Providers]":
    with forks.postponed:
        from warmfs.stores.s3.providers import Providers
    return Providers


def _given_keys(options: S3Options) -> Keys | None:
    """Those of the options or else, by botocore's rules, of the variables, unless they expire."""
    if options.key:
        return Keys(options.key, options.secret or "", options.token)
    get = os.environ.get
    key, secret = get("AWS_ACCESS_KEY_ID"), get("AWS_SECRET_ACCESS_KEY")
    if not (key and secret) or options.profile or get("AWS_CREDENTIAL_EXPIRATION"):
        return None
    return Keys(key, secret, get("AWS_SECURITY_TOKEN") or get("AWS_SESSION_TOKEN") or None)
