"""What to make of an error of the network."""

import errno
import http.client
import ssl

import urllib3

from warmfs.stores.http.retries import Transient
from warmfs.stores.http.routes import NotConnected

NETWORK_ERRORS = (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError, NotConnected)


def body_cut_short() -> Transient:
    return Transient("the reply was cut short", kind=ConnectionError, code=errno.ECONNRESET)


def to_transient(error: BaseException, host: str = "", has_answered: bool = True) -> Transient:
    """Only the innermost cause is quoted: the outer ones repeat the URL, which may be signed."""
    chain = [error]
    while inner := _wrapped_by(chain[-1]):
        chain.append(inner)
    root = chain[-1]
    if any(isinstance(link, urllib3.exceptions.LocationValueError) for link in chain):
        return Transient(f"{host!r} cannot be the name of a host", code=errno.EINVAL, attempts=1)
    speaks_no_http = type(root) is http.client.BadStatusLine  # Which would quote what it received.
    cause = type(root).__name__ + ("" if speaks_no_http else f": {root}") + (f" from {host}" if host else "")
    if isinstance(root, ssl.SSLCertVerificationError | FileNotFoundError):
        advice = "name the right certificates in REQUESTS_CA_BUNDLE or, for S3, AWS_CA_BUNDLE"
        return Transient(f"{cause}; {advice}", kind=ConnectionError, code=errno.ECONNABORTED, attempts=1)
    timed_out = isinstance(root, TimeoutError)
    kind, code = (TimeoutError, errno.ETIMEDOUT) if timed_out else (ConnectionError, errno.ECONNABORTED)
    if not has_answered and (speaks_no_http or isinstance(error, NotConnected | ssl.SSLError)):
        # More likely a mistyped endpoint than an outage.
        advice = "check the endpoint's scheme, host and port"
        return Transient(f"{cause}; {advice}", kind=kind, code=code, attempts=2 if timed_out else 4)
    return Transient(cause, kind=kind, code=code)


def _wrapped_by(error: BaseException) -> BaseException | None:
    """requests and urllib3 keep what they wrap in one of three places."""
    candidates = (error.__cause__, getattr(error, "reason", None), *error.args)
    return next((inner for inner in candidates if isinstance(inner, BaseException)), None)
