"""AWS's variables and profiles, in botocore's order. Of botocore, only the parser of the files is imported.

To botocore, an empty variable hides the sources that come after it. Here it counts as unset.
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

from botocore.configloader import load_config, raw_config_parse
from botocore.exceptions import BotoCoreError, ConfigNotFound, InvalidConfigError, ProfileNotFound

from warmfs.options import Parser, is_unset, parse_flag, parse_one, parse_text, parse_variable, unquote
from warmfs.stores.credentials import as_text
from warmfs.stores.s3.options import S3Options, parse_region, parse_style, parse_validation
from warmfs.transport.network import parse_endpoint, parse_verify

_FIPS_IN_REGION = re.compile(r"\Afips-|-fips\Z")


def with_aws_settings(options: S3Options) -> S3Options:
    """Fill in what the options leave open."""
    files, name = aws_files(), profile_name(options)
    try:
        config = _read(**files)
        if name is not None and name not in config["profiles"]:
            raise ProfileNotFound(profile=name)
        return _filled_in(options, config, config["profiles"].get(name or "default", {}))
    except BotoCoreError as error:
        advice = f"Check profile= or AWS_PROFILE, and the files {' and '.join(map(repr, files.values()))}."
        raise ValueError(f"Bad AWS configuration: {error}. {advice}") from None


def profile_name(options: S3Options) -> str | None:
    return options.profile or parse_variable(parse_text, "AWS_DEFAULT_PROFILE", "AWS_PROFILE")


def aws_files() -> dict[str, str]:
    """By botocore's names for them."""
    return {
        "config_file": unquote(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")),
        "credentials_file": unquote(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")),
    }


def describe_keys(key: str | None, secret: str | None, token: str | None) -> str:
    return as_text("keys", *((part or "").strip() for part in (key, secret, token)))


def _read(config_file: str, credentials_file: str) -> dict[str, Any]:
    config: dict[str, Any] = {"profiles": {}}
    with contextlib.suppress(ConfigNotFound):
        config = load_config(config_file)
    with contextlib.suppress(ConfigNotFound):
        for name, values in raw_config_parse(credentials_file).items():
            config["profiles"].setdefault(name, {}).update(values)
    return config


def _filled_in(options: S3Options, config: Mapping[str, Any], profile: Mapping[str, Any]) -> S3Options:
    section = profile["s3"] if isinstance(profile.get("s3"), dict) else {}
    values: dict[str, Any] = {}

    def fill(name: str, parser: Parser, *variables: str, source: Any = profile, key: str = "") -> None:
        value, key = values.get(name, getattr(options, name)), key or name
        if value is None:
            value = parse_variable(parser, *variables)
        values[name] = _setting(f"the profile's {key}", parser, source.get(key)) if value is None else value

    fill("region_name", parse_region, "AWS_REGION", "AWS_DEFAULT_REGION", key="region")
    fill("verify", parse_verify, "AWS_CA_BUNDLE", key="ca_bundle")
    fill("addressing_style", parse_style, source=section)
    fill("use_accelerate_endpoint", parse_flag, source=section)
    fill("use_dualstack_endpoint", parse_flag, source=section)
    fill("use_dualstack_endpoint", parse_flag, "AWS_USE_DUALSTACK_ENDPOINT")
    fill("use_fips_endpoint", parse_flag, "AWS_USE_FIPS_ENDPOINT")
    fill("response_checksum_validation", parse_validation, "AWS_RESPONSE_CHECKSUM_VALIDATION")
    fill("ignore_configured_endpoint_urls", _is_true, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS")
    if not (options.endpoint_url or values["ignore_configured_endpoint_urls"]):
        values["endpoint_url"] = _configured_endpoint(config, profile)
    region = values["region_name"] or ""
    if _FIPS_IN_REGION.search(region):  # The older way to ask for it.
        values |= {"region_name": _FIPS_IN_REGION.sub("", region), "use_fips_endpoint": True}
    elif region == "aws-global":
        values["region_name"] = None
    return dataclasses.replace(options, **values)


def _is_true(value: object) -> bool:
    """As botocore reads it, so that the two never go to different servers."""
    return str(value).lower() == "true"


def _setting(label: str, parser: Parser, value: object) -> Any:
    return None if is_unset(value) else parse_one(label, parser, value)


def _configured_endpoint(config: Mapping[str, Any], profile: Mapping[str, Any]) -> Any:
    variables = (os.environ.get(name) for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"))
    endpoint = next((value for value in variables if not is_unset(value)), None)
    if not endpoint and "services" in profile:
        if not (services := config.get("services", {}).get(profile["services"])):
            raise InvalidConfigError(error_msg=f"The services section {profile['services']!r} does not exist")
        endpoint = services.get("s3", {}).get("endpoint_url")
    endpoint = endpoint or profile.get("endpoint_url")
    return _setting("AWS_ENDPOINT_URL or the profile's endpoint_url", parse_endpoint, endpoint)
