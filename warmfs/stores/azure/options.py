"""The options that say which account to talk to, as whom, and what to say of each new blob.

The names are those of adlfs. Content settings and metadata are parsed straight into the headers of a write.
"""

import base64
import contextlib
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from warmfs.options import (
    Parser,
    hint,
    one_of,
    parse_all,
    parse_flag,
    parse_mapping,
    parse_nested,
    parse_text,
    parse_variable,
    unsupported,
)
from warmfs.stores.buckets import parse_attributes
from warmfs.stores.rest.formats import as_header, parse_header_value, parse_headers
from warmfs.stores.write_ids import WRITE_ID
from warmfs.transport.network import parse_endpoint, parse_timeout

METADATA = "x-ms-meta-"
WRITE_ID_HEADER = METADATA + WRITE_ID.replace("-", "_")
TAGS, TIER, SCOPE = "x-ms-tags", "x-ms-access-tier", "x-ms-encryption-scope"
SETTINGS = ("cache_control", "content_disposition", "content_encoding", "content_language", "content_type")

PUBLIC_SUFFIX = "core.windows.net"

# Azurite's one account, whose key Microsoft publishes.
_DEVELOPMENT = {
    "accountname": "devstoreaccount1",
    "accountkey": "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==",
    "blobendpoint": "http://127.0.0.1:10000/devstoreaccount1",
}
_LETTERS = {"t": "true", "f": "false"}
_CHAIN_LINKS = (
    *("broker", "cli", "developer_cli", "environment", "interactive_browser", "managed_identity"),
    *("powershell", "shared_token_cache", "visual_studio_code", "workload_identity"),
)
_SECRETS = ("account_key", "sas_token", "credential")
_PRINCIPAL = ("tenant_id", "client_id", "client_secret")


def _metadata(value: object) -> dict[str, str]:
    given, headers = parse_mapping(value), parse_headers(value)
    for name in given:
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise ValueError(f"Azure takes only letters, digits and underscores in a name, not {name!r}")
    return {METADATA + name: headers[name.lower()] for name in given}  # Azure keeps a name's case.


def _digest(value: object) -> str:
    return (
        base64.b64encode(value).decode()
        if isinstance(value, bytes | bytearray)
        else parse_header_value(value)
    )


def _content_settings(value: object) -> dict[str, str]:
    """A dict, or the Azure SDK's `ContentSettings`."""
    parsers: dict[str, Parser] = dict.fromkeys(SETTINGS, parse_header_value) | {"content_md5": _digest}
    if hasattr(value, "content_type"):
        value = {name: getattr(value, name, None) for name in parsers}
    return {
        f"x-ms-blob-{name.replace('_', '-')}": text for name, text in parse_nested(value, parsers).items()
    }


WRITE_PARSERS: dict[str, Parser] = {
    "content_settings": _content_settings,
    "content_type": as_header("x-ms-blob-content-type"),
    "metadata": _metadata,
    "standard_blob_tier": lambda value: {
        TIER: one_of("Hot", "Cool", "Cold", "Archive")(getattr(value, "value", value))
    },
    "tags": lambda value: {TAGS: urlencode(parse_mapping(value), quote_via=quote)},
}


def _account(value: object) -> str:
    name = parse_text(value).lower()
    if not re.fullmatch(r"[a-z0-9-]{1,63}", name):
        raise ValueError("expected the account's name alone, such as mystorage; a host goes in account_host")
    return name


def parse_key(value: object) -> str:
    try:
        base64.b64decode(key := parse_text(value), validate=True)
    except ValueError:
        raise ValueError("expected the account's key in base64, as the portal shows it") from None
    return key


def parse_sas(value: object) -> str:
    token = parse_text(value).rpartition("?")[2]
    if not re.search("(^|&)sig=", token):
        raise ValueError("expected a shared access signature, such as sv=...&sig=...")
    return quote(token, safe="%&=")


def _credential(value: object) -> object:
    if isinstance(value, str):
        return parse_sas(value) if "sig=" in value else parse_key(value)
    if inspect.iscoroutinefunction(getattr(value, "get_token", None)):
        raise ValueError("warmfs has no event loop; take the same class from azure.identity, not its .aio")
    if not any(hasattr(value, name) for name in ("get_token", "signature", "named_key")):
        raise ValueError(f"expected a key, a SAS or an Azure credential, not {type(value).__name__}")
    return value


def _connection(value: object) -> dict[str, Any]:
    pairs = [part.partition("=") for part in parse_text(value).split(";") if part.strip()]
    fields = {name.strip().lower(): text.strip() for name, _, text in pairs}
    if fields.get("usedevelopmentstorage", "").lower() == "true":
        fields = _DEVELOPMENT | fields
    if "blobendpoint" not in fields:
        if "accountname" not in fields:
            raise ValueError("expected Name=value pairs between semicolons, with AccountName or BlobEndpoint")
        scheme, suffix = fields.get("defaultendpointsprotocol", "https"), fields.get("endpointsuffix")
        fields["blobendpoint"] = (
            f"{scheme}://{_account(fields['accountname'])}.blob.{suffix or PUBLIC_SUFFIX}"
        )
    endpoint = parse_endpoint(fields["blobendpoint"])
    return {
        "account_name": _account(fields.get("accountname") or _account_at(endpoint)),
        "endpoint": endpoint,
        **({"account_key": parse_key(fields["accountkey"])} if "accountkey" in fields else {}),
        **({"sas_token": parse_sas(sas)} if (sas := fields.get("sharedaccesssignature")) else {}),
    }


def _account_at(endpoint: str) -> str:
    """Emulators put it in the path."""
    parts = urlsplit(endpoint)
    return parts.path.strip("/").partition("/")[0] or (parts.hostname or "").partition(".")[0]


# What adlfs hands on to DefaultAzureCredential.
_CHAIN_PARSERS: dict[str, Parser] = {
    **{f"exclude_{link}_credential": parse_flag for link in _CHAIN_LINKS},
    "managed_identity_client_id": parse_text,
}
_CONNECTION_PARSERS: dict[str, Parser] = {
    "account_name": _account,
    "account_key": parse_key,
    "sas_token": parse_sas,
    "connection_string": _connection,
    "credential": _credential,
    "tenant_id": parse_text,
    "client_id": parse_text,
    "client_secret": parse_text,
    "anon": parse_flag,
    "account_host": parse_endpoint,
    "version_aware": parse_flag,
    "connection_timeout": parse_timeout,
    "read_timeout": parse_timeout,
    "location_mode": lambda value: hint(one_of("primary")(value)),
    "request_session": unsupported("proxies and certificates come from the environment"),
    **dict.fromkeys(["assume_container_exists", "blocksize", "socket_timeout", "timeout"], hint),
}
AZURE_OPTION_PARSERS = _CONNECTION_PARSERS | _CHAIN_PARSERS | WRITE_PARSERS
_KINDS = {  # In the order in which they count.
    "account_key": "the account's key",
    "sas_token": "a shared access signature",
    "anon": "none (anon)",
    "client_secret": "a service principal",
}


@dataclass(frozen=True, kw_only=True)
class AzureOptions:
    account_name: str
    endpoint: str
    account_key: str | None = field(default=None, repr=False)
    sas_token: str | None = field(default=None, repr=False)
    credential: Any = field(default=None, repr=False)
    tenant_id: str | None = None
    client_id: str | None = None
    client_secret: str | None = field(default=None, repr=False)
    anon: bool = False
    version_aware: bool = False
    connection_timeout: float | None = None
    read_timeout: float | None = None
    chain: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)  # The attributes of every write.

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "AzureOptions":
        values = parse_all(given, _CONNECTION_PARSERS)
        if isinstance(credential := values.get("credential"), str):
            values["sas_token" if "sig=" in credential else "account_key"] = values.pop("credential")
        if endpoint := values.pop("account_host", None):
            values = {"endpoint": endpoint, "account_name": _account(_account_at(endpoint))} | values
        if connection := values.pop("connection_string", None):
            if values.get("account_name", connection["account_name"]) != connection["account_name"]:
                raise ValueError(f"The connection string is not for the account {values['account_name']!r}")
            if connection.keys() & _SECRETS:  # As in adlfs, it outranks all else.
                values = {
                    name: value for name, value in values.items() if name not in (*_SECRETS, *_PRINCIPAL)
                }
            values = connection | values
        else:
            values = _filled(values, _from_environment(values.get("account_name")))
        if "account_name" not in values:
            raise ValueError(
                "No Azure account is named. Pass account_name= or connection_string=, set "
                "AZURE_STORAGE_ACCOUNT_NAME, or write abfs://container@account.dfs.core.windows.net/path"
            )
        values.setdefault("endpoint", f"https://{values['account_name']}.blob.{PUBLIC_SUFFIX}")
        if "client_secret" in values and not values.keys() >= {*_PRINCIPAL}:
            raise ValueError("tenant_id, client_id and client_secret go together; give all or none")
        return cls(
            **values, chain=parse_all(given, _CHAIN_PARSERS), headers=parse_attributes(given, WRITE_PARSERS)
        )

    @property
    def data_lake_endpoint(self) -> str:
        return re.sub(r"^(\w+://[^/]*?\.)blob\.", r"\1dfs.", self.endpoint)

    def origin(self) -> str:
        """Where the credentials come from. For people, and so with no secret."""
        if self.credential is not None:
            return "the option credential"
        for name, kind in _KINDS.items():
            if value := getattr(self, name):
                with contextlib.suppress(ValueError):  # With a connection string, variables go unread.
                    if _from_environment(self.account_name).get(name) == value:
                        return f"{kind}, from the AZURE_STORAGE_* variables"
                return f"{kind}, from the options"
        return "azure-identity's default chain: variables, a managed identity, then az login"


def _filled(values: dict[str, Any], environment: Mapping[str, Any]) -> dict[str, Any]:
    """The environment may complete a service principal, but outranks no credentials that were passed."""
    outranked: tuple[str, ...] = ()
    if values.get("anon") or values.keys() & _SECRETS:
        outranked = (*_SECRETS, *_PRINCIPAL, "anon")
    elif values.keys() & _PRINCIPAL:
        outranked = (*_SECRETS, "anon")
    elif environment.keys() & _SECRETS:
        outranked = _PRINCIPAL
    return {name: value for name, value in environment.items() if name not in outranked} | values


def _from_environment(account: str | None) -> dict[str, Any]:
    """Keys and signatures that are set for one account are never sent to another."""
    named = parse_variable(_account, "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
    found = {
        "account_name": named,
        "tenant_id": parse_variable(parse_text, "AZURE_STORAGE_TENANT_ID"),
        "client_id": parse_variable(parse_text, "AZURE_STORAGE_CLIENT_ID"),
        "client_secret": parse_variable(parse_text, "AZURE_STORAGE_CLIENT_SECRET"),
        "anon": parse_variable(
            lambda text: parse_flag(_LETTERS.get(text.lower(), text)), "AZURE_STORAGE_ANON"
        ),
    }
    connection = parse_variable(_connection, "AZURE_STORAGE_CONNECTION_STRING")
    if connection and account in (None, connection["account_name"]):
        found |= connection
    elif named is None or account in (None, named):
        found["account_key"] = parse_variable(parse_key, "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY")
        found["sas_token"] = parse_variable(parse_sas, "AZURE_STORAGE_SAS_TOKEN")
    return {name: value for name, value in found.items() if value is not None}
