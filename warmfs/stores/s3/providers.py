"""What takes botocore's sessions and signers: searching its chain of credentials, and presigning URLs.

The functions tell whose credentials botocore would find, without the requests that getting them may take.
"""

import logging
import os
import threading
from typing import Any, NamedTuple

import botocore.session
from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError

from warmfs.stores.credentials import as_text, this_machine, token_holder, variables
from warmfs.stores.s3.options import S3Options
from warmfs.stores.s3.settings import aws_files, describe_keys, profile_name

# By botocore's names for its providers. Loading any of these reads only variables and files.
_WITH_KEYS = ("env", "shared-credentials-file", "config-file", "ec2-credentials-file", "boto-config")
_WITH_ROLES = ("assume-role-with-web-identity", "sso", "login")
_CONTAINER = ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI")
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN")

_ORIGINS = {
    "explicit": "the options key and secret",
    "env": "the variables AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "shared-credentials-file": "the profile {profile} in {credentials_file}",
    "config-file": "the profile {profile} in {config_file}",
    "assume-role": "the role of the profile {profile}",
    "assume-role-with-web-identity": "a role, by a web identity token",
    "sso": "the SSO login of the profile {profile}",
    "custom-process": "the credential_process of the profile {profile}",
    "container-role": "the container's role",
    "iam-role": "the machine's role",
}

# botocore logs all that it signs, tokens and encryption keys included. Others' signing is left alone.
_signing = threading.local()
logging.getLogger("botocore.auth").addFilter(lambda _: not getattr(_signing, "is_ours", False))


class Providers(NamedTuple):
    """Each call looks at the variables and files afresh."""

    settings: S3Options

    def search(self) -> tuple[str | None, str, Any]:
        """Whose the credentials are, their provider's name, and themselves: as a tuple, if they last."""
        session = self._new_session()
        source, found = _describe_source(session), session.get_credentials()
        lasting = found.get_frozen_credentials()[:3] if type(found) is Credentials else None
        return source, found.method if found else "", lasting or found

    def describe(self) -> str | None:
        return _describe_source(self._new_session())

    def origin(self, method: str) -> str:
        """For people, and so with no secret."""
        words = _ORIGINS.get(method, f"botocore's provider {method}")
        return words.format(profile=profile_name(self.settings) or "default", **aws_files())

    def presign(self, address: str, keys: tuple[str, str, str | None], region: str, seconds: int) -> str:
        request = AWSRequest("GET", address)
        signer = S3SigV4QueryAuth(Credentials(*keys), "s3", region, expires=seconds)
        try:
            _signing.is_ours = True
            signer.add_auth(request)
        finally:
            _signing.is_ours = False
        return str(request.url)

    def _new_session(self) -> Any:
        """botocore would take its variables literally, with their spaces and quotes, and even if empty."""
        settings = self.settings
        session = botocore.session.Session(profile=settings.profile)
        for_sts = {
            "region": settings.region_name,
            "use_dualstack_endpoint": settings.use_dualstack_endpoint,
            "use_fips_endpoint": settings.use_fips_endpoint,
        }
        for name, value in {"profile": profile_name(settings), **aws_files(), **for_sts}.items():
            session.get_component("config_store").set_config_variable(name, value)
        return session


class _UnknowableError(Exception):
    """Only a request, or running a program, could tell whose the credentials are."""


def _describe_source(session: Any) -> str | None:
    """A role is known by what entitles one to it, since its keys rotate."""
    try:
        return _first_source(session)
    except (_UnknowableError, BotoCoreError, LookupError, OSError, RuntimeError, ValueError):
        return None


def _first_source(session: Any) -> str:
    profile = session.get_scoped_config()
    for provider in session.get_component("credential_provider").providers:
        match provider.METHOD:
            case method if method in _WITH_KEYS:
                if found := provider.load():
                    return describe_keys(*found.get_frozen_credentials()[:3])
            case method if method in _WITH_ROLES:
                if provider.load():
                    return as_text(method, _web_identity(), _profiles(session))
            case "assume-role":
                if "role_arn" in profile and "web_identity_token_file" not in profile:
                    return as_text("assume-role", _profiles(session))
            case "custom-process" if "credential_process" not in profile:
                pass
            case "container-role":
                if variables(*_CONTAINER):
                    return _container()
            case "iam-role":
                return _instance(session)
            case _:
                break
    raise _UnknowableError


def _profiles(session: Any) -> list[object]:
    """The profile, and whatever it takes its credentials from. botocore has merged in the keys of each."""
    config, profile = session.full_config, session.get_scoped_config()
    chain: list[object] = []
    while profile not in chain:
        if "credential_process" in profile:  # A program may answer anything.
            raise _UnknowableError
        chain.append(profile)
        if "sso_session" in profile:
            chain.append(config["sso_sessions"][profile["sso_session"]])
        if "web_identity_token_file" in profile:
            chain.append(token_holder(profile["web_identity_token_file"]))
        if "credential_source" in profile:
            chain.append(_named_source(session, profile["credential_source"]))
        if "source_profile" in profile:
            profile = config["profiles"][profile["source_profile"]]
    return chain


def _named_source(session: Any, name: str) -> str:
    if name.lower() == "environment":
        return as_text(variables(*_KEYS))
    return _container() if name.lower() == "ecscontainer" else _instance(session)


def _web_identity() -> str:
    path = os.environ.get("AWS_WEB_IDENTITY_TOKEN_FILE")
    return as_text(variables("AWS_ROLE_ARN", "AWS_ROLE_SESSION_NAME"), path and token_holder(path))


def _container() -> str:
    path = os.environ.get("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")
    holder = token_holder(path) if path else os.environ.get("AWS_CONTAINER_AUTHORIZATION_TOKEN")
    return as_text("container", variables(*_CONTAINER), holder)


def _instance(session: Any) -> str:
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise _UnknowableError
    return as_text("instance", this_machine(), session.get_config_variable("ec2_metadata_service_endpoint"))
