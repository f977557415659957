"""Checks V4 signed URLs."""

import datetime
import hashlib
from urllib.parse import quote

from tools.gcs_fake import identities
from tools.gcs_fake.messages import ApiError, Request

_ALGORITHM = "GOOG4-RSA-SHA256"
_WEEK = 7 * 24 * 3600
_SKEW_SECONDS = 15 * 60


def is_signed(request: Request) -> bool:
    return any(name.lower() in ("x-goog-signature", "x-goog-algorithm") for name in request.query)


def verify(request: Request, now: float) -> None:
    query = {name.lower(): value for name, value in request.pairs}
    try:
        date = query["x-goog-date"]
        start = datetime.datetime.strptime(date, "%Y%m%dT%H%M%SZ").replace(tzinfo=datetime.UTC).timestamp()
        seconds = int(query["x-goog-expires"])
        signer, scope = query["x-goog-credential"].split("/", 1)
        day, _location, service_and_kind = scope.split("/", 2)
        header_names = query["x-goog-signedheaders"].split(";")
        signature = bytes.fromhex(query["x-goog-signature"])
        well_formed = (
            (query["x-goog-algorithm"], day, service_and_kind)
            == (_ALGORITHM, date[:8], "storage/goog4_request")
            and "host" in header_names
            and 0 < seconds <= _WEEK
        )
    except (KeyError, ValueError):
        well_formed = False
    if not well_formed:
        raise ApiError(400, "AuthorizationQueryParametersError", "The signing parameters are malformed.")
    digest = hashlib.sha256(_canonical_request(request, header_names).encode()).hexdigest()
    message = "\n".join([_ALGORITHM, date, scope, digest]).encode()
    if signer != identities.EMAIL or not identities.signed_by_service_account(message, signature):
        raise ApiError(403, "SignatureDoesNotMatch", "The signature does not match the request.")
    if now >= start + seconds:
        raise ApiError(400, "ExpiredToken", "The provided token has expired.")
    if now < start - _SKEW_SECONDS:
        raise ApiError(403, "AccessDenied", "The request is not valid yet.")


def _canonical_request(request: Request, header_names: list[str]) -> str:
    pairs = [(quote(name, safe=""), quote(value, safe="")) for name, value in request.pairs]
    query = "&".join(f"{name}={value}" for name, value in sorted(pairs) if name.lower() != "x-goog-signature")
    headers = "".join(f"{name}:{' '.join(request.headers.get(name, '').split())}\n" for name in header_names)
    return "\n".join(
        [request.method, request.path, query, headers, ";".join(header_names), "UNSIGNED-PAYLOAD"]
    )
