"""The token endpoint."""

import base64
import json
import time
from urllib.parse import parse_qsl

from tools.gcs_fake import identities
from tools.gcs_fake.messages import JSON_TYPE, Request, Response
from tools.gcs_fake.service import Service

_JWT_BEARER = "urn:ietf:params:oauth:grant-type:jwt-bearer"
_GOOGLES_AUDIENCE = "https://oauth2.googleapis.com/token"  # google-auth names it whatever `token_uri` says.
_STORAGE_SCOPES = ("/auth/devstorage.", "/auth/cloud-platform")
_SKEW_SECONDS = 300


def grant(service: Service, request: Request) -> Response:
    form = dict(parse_qsl(request.body.decode(errors="replace")))
    if form.get("grant_type") == "refresh_token":
        problem = None if identities.USER.items() <= form.items() else "Unknown client or refresh token."
    elif form.get("grant_type") == _JWT_BEARER:
        try:
            problem = _problem_with_assertion(service, request, form["assertion"])
        except (ValueError, KeyError, TypeError):
            problem = "Malformed JWT."
    else:
        return _refusal("unsupported_grant_type", "Invalid grant_type.")
    if problem:
        return _refusal("invalid_grant", problem)
    token = service.issue_token()
    return request.reply({"access_token": token, "expires_in": service.token_seconds, "token_type": "Bearer"})


def _problem_with_assertion(service: Service, request: Request, assertion: str) -> str | None:
    header, claims, signature = (base64.urlsafe_b64decode(part + "==") for part in assertion.split("."))
    header, claims = json.loads(header), json.loads(claims)
    signed = assertion.rpartition(".")[0].encode()
    if header["alg"] != "RS256" or not identities.signed_by_service_account(signed, signature):
        return "Invalid JWT Signature."
    if claims["iss"] != identities.EMAIL:
        return "Invalid grant: account not found"
    if claims["aud"] not in (_GOOGLES_AUDIENCE, f"{request.origin}/token"):
        return "Invalid JWT: wrong audience."
    if not any(scope in claims.get("scope", "") for scope in _STORAGE_SCOPES):
        return "Invalid JWT: no scope that covers Cloud Storage."
    # Either clock will do: a test that moves `now` to expire a token does not move its client's clock.
    current = any(
        claims["iat"] - _SKEW_SECONDS <= now < claims["exp"] for now in (service.now(), time.time())
    )
    if not current or claims["exp"] - claims["iat"] > 3600 + _SKEW_SECONDS:
        return "Invalid JWT: it must be current and last at most an hour."
    return None


def _refusal(error: str, description: str) -> Response:
    body = json.dumps({"error": error, "error_description": description}).encode()
    return Response(400, {"Content-Type": JSON_TYPE}, [body])
