"""Options as users type them, in arguments or `WARMFS_*` variables, turned into checked values.

`Options` holds those of every filesystem. A parser takes what was typed and returns the value, or raises
`ValueError`; the stores build their own options from the same parsers.
"""

import datetime
import difflib
import math
import os
import re
import resource
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from warmfs import engine
from warmfs.clock import SYSTEM_CLOCK, Clock

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

Parser = Callable[[Any], Any]

_ENVIRONMENT_PREFIX = "WARMFS_"
_DEFAULT_BLOCK_SIZE = 512 * KIB
_USUAL_REQUESTS, _USUAL_SMALL_REQUESTS = 64, 256
_MAX_REQUESTS = 1024  # Each is a socket, so even `inf` stops somewhere.
_SHARE_OF_DESCRIPTORS = 4  # Of the process's limit, a filesystem's connections take one in so many.

# What libraries pass to any filesystem. None of it can change a result, so it is accepted and ignored.
_FILESYSTEM_HINTS = {
    "auto_mkdir",
    "batch_size",
    "block_size",
    "cache_options",
    "cache_type",
    "default_block_size",
    "default_cache_type",
    "default_fill_cache",
    "listings_expiry_time",
    "loop",
    "max_paths",
    "use_listings_cache",
}
# Meant for aiohttp, and passed whatever the protocol. With these values they ask for what happens anyway.
_CLIENT_HINTS = [("requote_redirect_url", False), ("trust_env", True)]

_QUANTITY = re.compile(r"(inf(?:inity)?|(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)")
_SIZE_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in [("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024)]
}
_TIME_UNITS = {"": 1, "ms": 0.001} | {
    name: seconds
    for names, seconds in [
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
    ]
    for name in names.split()
}
_FLAGS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
# By spelling alone, these would be taken for other options, or for none.
_GUESSES = {
    "(max_)?cache_?size": "cache_bytes",
    "cache_(storage|path|folder)|disk_cache(_dir)?": "cache_dir",
    "(disk_cache|cache_dir)(_max)?_(size|bytes)": "cache_dir_bytes",
    "(aws_)?access_key(_id)?": "key",
    "(aws_)?secret(_access)?_key": "secret",
    "(aws_)?session_token": "token",
    "anonymous|no_sign_request|skip_signature": "anon",
    "endpoint(_override)?": "endpoint_url",
    "region": "region_name",
}
# Passed over in silence, a variable for one of these would mean another server or another account.
_NOT_FROM_VARIABLES = {
    "endpoint_url": "AWS_ENDPOINT_URL",
    "region_name": "AWS_REGION",
    "profile": "AWS_PROFILE",
    "key": "AWS_ACCESS_KEY_ID",
    "secret": "AWS_SECRET_ACCESS_KEY",
    "anon": "",
}

_SHOWN_UNITS = ("KiB", "MiB", "GiB", "TiB", "PiB")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of every filesystem, whatever its store."""

    cache_bytes: float = 512 * MIB
    cache_block_size: int | None = None
    cache_max_age: float = 3600
    cache_dir: str = ""
    cache_dir_bytes: float | None = None  # Unless they are given, these two are the folder's own.
    cache_dir_max_age: float | None = None
    metadata_ttl: float = 0
    max_concurrency: int | None = None
    part_size: int | None = None
    verify_downloads: bool = True
    hedge_reads: bool = True
    transport: str = ""
    clock: Clock = SYSTEM_CLOCK
    is_cache_bytes_given: bool = field(default=False, compare=False)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        arguments = parse_all(given, OPTION_PARSERS)
        arguments |= _from_environment(overridden=arguments)
        return cls(**arguments, is_cache_bytes_given="cache_bytes" in arguments)

    @property
    def chosen_transport(self) -> str:
        return self.transport or ("native" if engine.IS_USED else "requests")

    @property
    def concurrency(self) -> int:
        return self.max_concurrency or _affordable(_USUAL_REQUESTS)

    @property
    def small_concurrency(self) -> int:
        """Small requests mostly wait, so more are worth having, unless each needs a thread."""
        is_cheap = self.chosen_transport == "native"
        return self.max_concurrency or _affordable(_USUAL_SMALL_REQUESTS if is_cheap else _USUAL_REQUESTS)

    @property
    def block_size(self) -> int:
        """Unless it was given, a small cache gets smaller blocks, so that read-ahead has room."""
        if self.cache_block_size:
            return self.cache_block_size
        size = MIB if self.cache_dir else _DEFAULT_BLOCK_SIZE  # The disk cache fetches no less.
        while size > 4 * KIB and 0 < self.cache_bytes < 16 * size:
            size //= 2
        return size


def _from_environment(overridden: Collection[str]) -> dict[str, Any]:
    found = {}
    for variable, value in os.environ.copy().items():
        if not variable.upper().startswith(_ENVIRONMENT_PREFIX) or is_unset(value):
            continue
        name = variable[len(_ENVIRONMENT_PREFIX) :].lower()
        if name in _VARIABLE_PARSERS:
            if name not in overridden:
                found[name] = parse_one(variable, _VARIABLE_PARSERS[name], value)
        elif option := meant_by(name, _NOT_FROM_VARIABLES):
            usual = f", or for S3 set {_NOT_FROM_VARIABLES[option]}" if _NOT_FROM_VARIABLES[option] else ""
            raise ValueError(f"Unknown variable {variable}. Unset it, and pass {option}={usual}")
        # Users' own scripts may share the prefix, so only a near miss counts as a mistake.
        elif close := _closest(name, _VARIABLE_PARSERS, cutoff=0.65):
            raise ValueError(
                f"Unknown variable {variable}. Did you mean {_ENVIRONMENT_PREFIX}{close[0].upper()}?"
            )
    return found


def parse_one(label: str, parser: Parser, value: object) -> Any:
    try:
        return parser(value)
    except ValueError as error:
        raise ValueError(f"Bad value for {label}: {error}") from None


def parse_all(given: Mapping[str, Any], parsers: Mapping[str, Parser]) -> dict[str, Any]:
    """The values of `given` that `parsers` names. `None` and empty text count as not given, as hints do."""
    parsed = {
        name: parse_one(name, parser, given[name])
        for name, parser in parsers.items()
        if not is_unset(given.get(name))
    }
    return {name: value for name, value in parsed.items() if value is not None}


def parse_nested(value: object, parsers: Mapping[str, Parser]) -> dict[str, Any]:
    """An option that is itself a dict of options."""
    given = parse_mapping(value)
    refuse_unknown(given, parsers, "key")
    return parse_all(given, parsers)


def parse_variable(parser: Parser, *names: str) -> Any:
    """The first of these environment variables that is set, or None."""
    for name in names:
        if not is_unset(os.environ.get(name)):
            return parse_one(name, parser, os.environ[name])
    return None


def is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and not unquote(value))


def without_hints(options: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in options.items() if name not in _FILESYSTEM_HINTS}
    if isinstance(client := kept.get("client_kwargs"), Mapping):
        kept["client_kwargs"] = dict(item for item in client.items() if item not in _CLIENT_HINTS)
        if not kept["client_kwargs"]:
            del kept["client_kwargs"]
    return kept


def refuse_unknown(given: Collection[str], known: Collection[str], kind: str = "option") -> None:
    for name in given:
        if name not in known:
            close = _closest(str(name).lower(), known, cutoff=0.7)
            advice = (
                f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(sorted(known)) or 'none'}."
            )
            raise ValueError(f"Unknown {kind} {name!r}. {advice}")


def refuse_near_misses(given: Collection[str], own: Collection[str], synonyms: Mapping[str, str]) -> None:
    """Catch a misspelt argument of a function that hands all but its `own` on as options."""
    for name in given:
        for meant in [synonyms[name]] if name in synonyms else _closest(name.lower(), own, cutoff=0.8):
            raise ValueError(f"Unknown option {name!r}. Did you mean {meant!r}?")


def meant_by(name: str, known: Collection[str]) -> str | None:
    """The option that has this name, here or in other tools."""
    guessed = (meant for guess, meant in _GUESSES.items() if re.fullmatch(guess, name))
    return next((each for each in (name, *guessed) if each in known), None)


def _closest(name: str, known: Collection[str], cutoff: float) -> list[str]:
    return difflib.get_close_matches(meant_by(name, known) or name, known, n=1, cutoff=cutoff)


def parse_seconds(value: object) -> float:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    return _quantity(value, _TIME_UNITS, "seconds, or a time such as 0, 30s, 5m, 2h or inf")


def parse_count(value: object) -> int:
    expected = "a whole number from 1 up"
    count = _quantity(value, {"": 1}, expected)
    if not 1 <= count < math.inf or count % 1:
        raise ValueError(f"expected {expected}, not {value!r}")
    return int(count)


def parse_flag(value: object) -> bool:
    try:
        return _FLAGS[unquote(str(value)).lower()]
    except KeyError:
        raise ValueError(f"expected true or false, not {value!r}") from None


def parse_text(value: object) -> str:
    """One line of text. It may be a secret, so errors do not repeat it."""
    if not isinstance(value, str):
        raise ValueError(f"expected text, not {type(value).__name__}")
    if not unquote(value).isprintable():
        raise ValueError("it holds a line break or another control character")
    return unquote(value)


def parse_mapping(value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a dict, not {type(value).__name__}")
    return value


def one_of(*choices: str) -> Parser:
    """Whatever the letter case, the answer is spelt as in `choices`."""

    def parse(value: object) -> str:
        for choice in choices:
            if unquote(str(value)).lower() == choice.lower():
                return choice
        raise ValueError(f"expected {' or '.join(map(repr, choices))}, not {value!r}")

    return parse


def hint(value: object) -> None:
    """The parser of a setting that tunes another library, and cannot change a result."""


def unsupported(advice: str) -> Parser:
    """The parser of another library's setting that can only be left off."""

    def parse(value: object) -> None:
        if value is not False:
            raise ValueError(f"warmfs cannot honour it; {advice}")

    return parse


def unquote(text: str) -> str:
    """Drop the spaces and quotes that `.env` files and copying leave around a value."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def size_text(size: float) -> str:
    if size < 1024:
        return f"{size:.0f} B"
    for unit in _SHOWN_UNITS:
        size /= 1024
        if round(size, 1) < 1024 or unit == _SHOWN_UNITS[-1]:
            break
    return f"{size:.1f} {unit}"


def _quantity(value: object, units: Mapping[str, float], expected: str) -> float:
    match = _QUANTITY.fullmatch(unquote(str(value)).lower())
    if not match or match[2] not in units:
        raise ValueError(f"expected {expected}, not {value!r}")
    return float(match[1]) * units[match[2]]


def _size_limit(value: object) -> float:
    size = _quantity(value, _SIZE_UNITS, "a size such as 0, 2GiB, 500M or inf")
    return size if math.isinf(size) else round(size)


def parse_size(value: object) -> int:
    size = _quantity(value, _SIZE_UNITS, "a size such as 8MiB")
    if not 1 <= size < math.inf:
        raise ValueError(f"expected a finite size above zero, such as 8MiB, not {value!r}")
    return round(size)


def _affordable(requests: int) -> int:
    """A transfer holds a local file open beside each connection."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return requests if limit == resource.RLIM_INFINITY else min(requests, limit // _SHARE_OF_DESCRIPTORS)


def _concurrency(value: object) -> int:
    is_past_limit = _quantity(value, {"": 1}, "a whole number from 1 up") > _MAX_REQUESTS
    return _MAX_REQUESTS if is_past_limit else parse_count(value)


def _folder(value: object) -> str:
    """An absolute path, so that a change of directory does not move it; or the empty string, for none."""
    if isinstance(value, os.PathLike):
        text = os.fsdecode(value)
        if re.match(r"[a-z][\w+]+:/", text):  # A Path keeps only one of a URL's slashes.
            raise ValueError(f"expected a local folder such as ~/.cache/warmfs, not {value!r}")
        # A Path may have been typed, or have been found on the disk with a dollar in its name.
        if (dollar := re.match(r".*\$[^/]*", text)) and not os.path.isdir(os.path.expanduser(dollar[0])):
            text = _expand_variables(text)
    else:
        text = _expand_variables(unquote(str(value))).removeprefix("file://")
        if not _FLAGS.get(text.lower(), text.lower() not in ("none", "null")):
            return ""
        if not isinstance(value, str) or text.lower() in _FLAGS or "://" in text:
            raise ValueError(f"expected a local folder such as ~/.cache/warmfs, not {value!r}")
    if not text.isprintable():
        raise ValueError(f"{text!r} holds a line break or another control character")
    if (path := os.path.expanduser(text)).startswith("~"):
        raise ValueError(f"{text!r} names the home of a user who does not exist; is a slash missing?")
    return os.path.abspath(path)


def _expand_variables(path: str) -> str:
    for name in re.findall(r"(?:^|/)\$\{?(\w+)", path):
        if not os.environ.get(name):
            raise ValueError(f"{path!r} holds a variable that is not set")
    if "${" in (expanded := os.path.expandvars(path)):
        raise ValueError(f"{path!r} holds a variable that is not set, or a form that only a shell knows")
    return expanded


def _clock(value: object) -> Clock:
    if not isinstance(value, Clock) or isinstance(value, type):
        raise ValueError(f"expected a clock such as warmfs.FakeClock(0), not {value!r}")
    return value


def _transport(value: object) -> str:
    chosen: str = one_of("native", "requests")(value)
    if chosen == "native" and not engine.IS_USED:
        reason = "WARMFS_TRANSPORT has turned it off" if engine.IS_BUILT else "it was installed without Rust"
        raise ValueError(f"warmfs has no native engine here, since {reason}")
    return chosen


_VARIABLE_PARSERS: dict[str, Parser] = {
    "cache_bytes": _size_limit,
    "cache_block_size": parse_size,
    "cache_max_age": parse_seconds,
    "cache_dir": _folder,
    "cache_dir_bytes": _size_limit,
    "cache_dir_max_age": parse_seconds,
    "metadata_ttl": parse_seconds,
    "max_concurrency": _concurrency,
    "part_size": parse_size,
    "verify_downloads": parse_flag,
    "hedge_reads": parse_flag,
    "transport": _transport,
}
OPTION_PARSERS = _VARIABLE_PARSERS | {"clock": _clock}
