"""What `token=` stands for, told without the requests that google-auth makes while it searches."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from google.auth.credentials import AnonymousCredentials
from google.auth.crypt import RSASigner
from google.oauth2 import credentials as user_account
from google.oauth2 import service_account

from warmfs.options import unquote
from warmfs.stores.identities import as_text, this_machine, token_holder, variables

_ACCESS_TOKEN = re.compile(r"[\w.~+/-]+=*", re.ASCII)
_RENEWED = ("access_token", "expiry", "id_token", "rapt_token", "token")
_ANONYMOUS = as_text("anonymous")


def is_access_token(text: str) -> bool:
    """Otherwise it is a key file, or the name of one."""
    if text.startswith("{") or os.path.isfile(path := os.path.expanduser(text)):
        return False
    is_path = text.endswith(".json") or ("/" in text and not text.startswith("ya29."))
    if is_path or not _ACCESS_TOKEN.fullmatch(text):
        shown = f" ({path!r})" if text.endswith(".json") else ""
        raise ValueError(f"token= is no access token, and no file has that name{shown}")
    return True


def named_key_file() -> str:
    """Without the spaces, quotes and `~` of a `.env` file, if that finds it."""
    typed = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", "")
    return path if os.path.isfile(path := os.path.expanduser(unquote(typed))) else typed


def read_key_file(text: str) -> Any:
    if text.startswith("{"):
        return json.loads(text)
    with open(os.path.expanduser(text), "rb") as file:
        return json.load(file)


def describe_source(token: Any) -> str | None:
    try:
        if token in (None, "google_default"):
            return _default(is_optional=token is None)
        if token in ("anon", "cloud"):
            return _ANONYMOUS if token == "anon" else _machine()
        if isinstance(token, str):
            return as_text("token", token) if is_access_token(token) else _key_file(read_key_file(token))
        return _key_file(token) if isinstance(token, Mapping) else _object(token)
    except (AttributeError, LookupError, OSError, TypeError, ValueError):  # A file may hold any JSON.
        return None


def origin_of(token: Any, *, is_emulated: bool) -> str:
    """For people, and so with no secret: a key may have been pasted where its file's name belongs."""
    if token in ("anon", "cloud"):
        return "none, by the option anon or token" if token == "anon" else "the machine's metadata server"
    if token not in (None, "google_default"):
        is_file = isinstance(token, str) and os.path.isfile(os.path.expanduser(token))
        return f"the key file {token}, by the option token" if is_file else "the option token"
    if token is None and is_emulated:
        return "none, since STORAGE_EMULATOR_HOST is set"
    if path := named_key_file():
        found = f"the key file {path}" if os.path.isfile(path) else "a file that does not exist"
        return f"{found}, by GOOGLE_APPLICATION_CREDENTIALS"
    if os.path.isfile(path := _gcloud_file()):
        return f"gcloud's login in {path}"
    if os.environ.get("NO_GCE_CHECK") != "true":
        return "the machine's metadata server, if it has one"
    return "none were found"


def _gcloud_file() -> str:
    folder = os.environ.get("CLOUDSDK_CONFIG", os.path.expanduser("~/.config/gcloud"))
    return os.path.join(folder, "application_default_credentials.json")


def _default(*, is_optional: bool) -> str | None:
    """In the order of `google.auth.default`."""
    if path := named_key_file():
        return _key_file(read_key_file(path))
    if os.path.isfile(path := _gcloud_file()):
        return _key_file(read_key_file(path))
    if os.environ.get("NO_GCE_CHECK") != "true":
        return _machine()
    return _ANONYMOUS if is_optional else None


def _machine() -> str:
    return as_text("machine", this_machine(), variables("GCE_METADATA_HOST", "GCE_METADATA_ROOT"))


def _key_file(info: Mapping[str, Any]) -> str | None:
    lasting = {name: value for name, value in info.items() if name not in _RENEWED}
    if "private_key" in info or "refresh_token" in info:
        return as_text(lasting)
    if "source_credentials" in info:
        source = _key_file(lasting.pop("source_credentials"))
    else:  # Federated. Only a token in a file can be seen without asking a server or running a program.
        source = token_holder(info["credential_source"]["file"])
    return source and as_text(lasting, source)


def _object(held: Any) -> str | None:
    """A subclass may get its tokens anywhere."""
    if type(held) is service_account.Credentials and isinstance(held.signer, RSASigner):
        proof = held.sign_bytes(b"warmfs").hex()  # The same key always gives the same signature.
        subject = vars(held)["_subject"]
        return as_text(held.service_account_email, proof, subject, sorted(held.scopes or ()))
    if type(held) is user_account.Credentials and held.refresh_handler is None:
        if not held.refresh_token:
            return as_text("token", held.token)
        return as_text(held.client_id, held.client_secret, held.refresh_token, sorted(held.scopes or ()))
    return _ANONYMOUS if type(held) is AnonymousCredentials else None
