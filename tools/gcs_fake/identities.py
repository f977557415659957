"""The one service account and the one user that the fake knows."""

import threading

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

PROJECT = "test-project"
EMAIL = f"tester@{PROJECT}.iam.gserviceaccount.com"
USER = {"client_id": "test-client", "client_secret": "test-secret", "refresh_token": "test-refresh-token"}

_key: rsa.RSAPrivateKey | None = None
_key_lock = threading.Lock()


def service_account_info(token_uri: str) -> dict[str, str]:
    pem = _private_key().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    # No `universe_domain`: naming Google's lets google-auth look up access boundaries at Google's own hosts.
    return {
        "type": "service_account",
        "project_id": PROJECT,
        "private_key_id": "test-key",
        "private_key": pem.decode(),
        "client_email": EMAIL,
        "client_id": "1",
        "token_uri": token_uri,
    }


def authorized_user_info(token_uri: str) -> dict[str, str]:
    return {"type": "authorized_user", **USER, "token_uri": token_uri}


def signed_by_service_account(message: bytes, signature: bytes) -> bool:
    try:
        _private_key().public_key().verify(signature, message, padding.PKCS1v15(), hashes.SHA256())
    except InvalidSignature:
        return False
    return True


def _private_key() -> rsa.RSAPrivateKey:
    global _key
    with _key_lock:
        _key = _key or rsa.generate_private_key(public_exponent=65537, key_size=2048)
        return _key
