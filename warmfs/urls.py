"""Names as text: URLs as users type them, the objects that stand for one, and how a store's names nest."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from warmfs.errors import shortened
from warmfs.paths import parse_url

# Taken for a local path, one of these would be read or written somewhere unintended.
_NEARLY_A_URL = re.compile(
    r"""[\s"']*(?:warm\+\w+|warmfile|(?:warm)?(?:s3a?|gc?s|az|abfss?|https?|memory))(?::[/\\]|//)|warm::""",
    re.IGNORECASE,
)

_CHAIN = re.compile(r"(?!warm::)(?:\w*cached?::|(?:\w+::)+[\w+]+:/)")  # As in `simplecache::s3://b/k`.

# Here warmfs reaches the same objects as fsspec's own filesystem. Its memory store is another one.
_SAME_AS_FSSPEC = frozenset(
    ["s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "http", "https", "file", "local"]
)


def with_warm_schemes(*plain: str) -> tuple[str, ...]:
    """A class's `protocol`. The URL patterns of some libraries take no plus, so `warms3` is the usual form.

    It comes first and last, since fsspec builds URLs from the one, and `datasets` from the other.
    """
    return (*(start + scheme for start in ("warm", "warm+", "") for scheme in plain), f"warm{plain[0]}")


def plain_scheme(scheme: str) -> str:
    return scheme.removeprefix("warm").removeprefix("+")


LOCAL_SCHEMES = ("warmfile", "warm+file", "file", "local", "warmfile")


def to_url(place: Any, options: Mapping[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
    """The URL or local path that text, a path object or a `UPath` names, and the options that reach it.

    `options` win over those of a `UPath`.
    """
    if isinstance(place, str):
        return place, {**(options or {})}
    if is_universal_path(place):
        url, own = _of_universal_path(place)
        return url, {**own, **(options or {})}
    if isinstance(place, os.PathLike):
        # For a URL, cloudpathlib's __fspath__ gives a local copy, which is another place.
        return str(place) if parse_url(str(place)).scheme else os.fsdecode(place), {**(options or {})}
    raise TypeError(f"Expected a path or URL, not {type(place).__name__}")


def url_of(place: Any) -> str:
    """The URL alone, for a filesystem that is chosen already."""
    return place if type(place) is str else to_url(place)[0]


def is_universal_path(place: Any) -> bool:
    """Told by its attributes, since universal-pathlib need not be installed."""
    return all(hasattr(type(place), name) for name in ("protocol", "storage_options", "path"))


def another_store(place: Any, differing: Sequence[str] = ()) -> ValueError:
    """For a `UPath` that was given to a filesystem which is not its own. The values may be secrets."""
    how = f"other options ({', '.join(differing)})" if differing else f"the protocol {place.protocol!r}"
    advice = "use warmfs.open, or warmfs.copy between stores"
    return ValueError(f"This UPath has {how}, and so belongs to another filesystem; {advice}")


def refuse_other_options(place: Any, given: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """With another endpoint or account, the same name is another object."""
    if differing := [name for name, value in given.items() if own.get(name) != value]:
        raise another_store(place, differing)


def _of_universal_path(place: Any) -> tuple[str, dict[str, Any]]:
    """Not from its text, which keeps the old path in the later links of a chain after a join."""
    protocol, options = place.protocol, dict(place.storage_options)
    if not protocol:
        return str(place), {}
    if not place.is_absolute() and "://" not in str(place):
        raise ValueError(f"The {protocol} path {shortened(str(place))!r} is relative; join it to its folder")
    if protocol not in _SAME_AS_FSSPEC and not protocol.startswith("warm"):
        return f"warm://{place.path}", {"target_protocol": protocol, "target_options": options}
    if protocol == "warm":
        options.pop("fo", None)  # The path that it was first made with.
    is_whole = protocol.endswith(("http", "https"))
    return f"{protocol}://{place.path.partition('://')[2] if is_whole else place.path}", options


def split_scheme(path: Any) -> tuple[str, str]:
    """The scheme in lower case, or the empty string for a plain path, and the rest."""
    text = url_of(path)
    scheme, host, rest = parse_url(text)
    if scheme:
        return scheme.lower(), host + rest
    if _CHAIN.match(text):
        raise ValueError(
            f"Only fsspec opens a chained URL such as {shortened(text)!r}. Give the last URL alone, "
            "with cache_dir to cache it on disk, or start the chain with warm::"
        )
    if _NEARLY_A_URL.match(text) or text.startswith("://"):
        raise ValueError(
            f"Malformed URL {shortened(text)!r}: expected scheme://bucket/key, with no spaces or "
            "quotes around it. (pathlib drops one of the two slashes; use warmfs.paths.join.)"
        )
    return "", text


def is_plain_path(url: str) -> bool:
    """Whether it is a local path, and no URL."""
    return not url.startswith("warm::") and not split_scheme(url)[0]


def local_name(path: Any) -> str:
    """The absolute path of a local file, given as a path or a file URL."""
    scheme, rest = split_scheme(path)
    if scheme not in ("", *LOCAL_SCHEMES):
        raise ValueError(f"Expected a local path, not a {scheme}:// URL; are the arguments swapped?")
    if not rest:
        raise ValueError("The local path is empty; use '.' for the current directory")
    return os.path.abspath(_past_links(os.path.expanduser(rest))).replace(os.sep, "/").replace("//", "/")


def _past_links(path: str) -> str:
    """After a link, `..` leads up from where the link leads. Going by the text would reach another file."""
    if ".." not in path or ".." not in (segments := path.split("/")):
        return path
    end = len(segments) - segments[::-1].index("..")
    start = "/".join(segments[:end])
    real = os.path.realpath(start)
    return path if real == os.path.realpath(os.path.abspath(start)) else "/".join([real, *segments[end:]])


def is_root(name: str) -> bool:
    return name in ("", "/")


def prefix_of(directory: str) -> str:
    return directory if is_root(directory) else directory + "/"


def parent_of(name: str) -> str:
    return name.rpartition("/")[0] or ("/" if name.startswith("/") else "")


def directory_of(prefix: str) -> str:
    """Where the names that start so lie."""
    return parent_of(prefix + "x")


def ancestors_of(name: str) -> Iterator[str]:
    """Nearest first, without the root."""
    while not is_root(name := parent_of(name)):
        yield name
