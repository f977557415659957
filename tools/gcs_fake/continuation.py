"""Opaque tokens that carry their own state, so that using one twice is harmless."""

import base64
import hashlib
import json
from typing import Any

from tools.gcs_fake.messages import invalid

_SEAL_BYTES = 8


def encode(state: object, scope: object) -> str:
    """The token is good only for the same `scope`. Its `+/=` catch a client that does not escape it."""
    text = json.dumps(state).encode()
    return "+/" + base64.b64encode(_seal(text, scope) + text).decode() + "="


def decode(token: str, scope: object) -> Any:
    try:
        state = json.loads(base64.b64decode(token[2:-1])[_SEAL_BYTES:])
        if encode(state, scope) == token:
            return state
    except ValueError:
        pass
    raise invalid(f"The token was not issued for this request: {token}")


def _seal(text: bytes, scope: object) -> bytes:
    return hashlib.sha256(repr(scope).encode() + text).digest()[:_SEAL_BYTES]
