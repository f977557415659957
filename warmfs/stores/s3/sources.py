"""Where botocore would get credentials, told without the requests that getting them may take."""

import os
from typing import Any

from botocore.exceptions import BotoCoreError

from warmfs.stores.identities import as_text, this_machine, token_holder, variables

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


class _UnknowableError(Exception):
    pass


def describe_keys(key: str | None, secret: str | None, token: str | None) -> str:
    return as_text("keys", *((part or "").strip() for part in (key, secret, token)))


def origin_of(credentials: Any, session: Any) -> str:
    """For people, and so with no secret."""
    files = {name: session.get_config_variable(name) for name in ("credentials_file", "config_file")}
    words = _ORIGINS.get(credentials.method, f"botocore's provider {credentials.method}")
    return words.format(profile=session.profile or "default", **files)


def describe_source(session: Any) -> str | None:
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
