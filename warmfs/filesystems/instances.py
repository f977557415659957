"""One filesystem for each set of options in a process.

fsspec keeps one for each thread, which would multiply connections and split statistics and metadata, and
it does not notice when the environment changes.
"""

import os
import weakref
from collections import OrderedDict
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.config import apply_config
from fsspec.utils import tokenize

from warmfs.options import OPTION_PARSERS, parse_all, parse_flag
from warmfs.runtime import forks

_PREFIXES = ("WARMFS_", "AWS_", "AZURE_", "CLOUDSDK_", "GCSFS_", "GOOGLE_", "STORAGE_EMULATOR_", "SSL_CERT_")
_SUFFIXES = ("_PROXY", "_CA_BUNDLE")
_OBJECTS = ("clock", "credential", "fs", "token")

# Of those that nobody else holds. Each has connections, and its options may never come again.
_MAX_KEPT = 32

_instances: weakref.WeakValueDictionary[tuple[type, str], Any] = weakref.WeakValueDictionary()
_latest: OrderedDict[tuple[type, str], Any] = OrderedDict()


class SharedInstances(type(AbstractFileSystem)):  # type: ignore[misc]
    def __call__(cls, *args: Any, skip_instance_cache: bool = False, **options: Any) -> Any:
        if plain_class := vars(cls).get("_plain_class"):
            return plain_class(*args, skip_instance_cache=skip_instance_cache, **options)
        options = apply_config(cls, options)
        is_async = parse_all(
            {"asynchronous": options.pop("asynchronous", None)}, {"asynchronous": parse_flag}
        )
        options = cls._identifying(options)
        if folder := parse_all(options, {"cache_dir": OPTION_PARSERS["cache_dir"]}).get("cache_dir"):
            # A pickled copy may be opened in another directory. Text would have its `$` expanded again.
            options["cache_dir"] = Path(folder)
        skip_instance_cache = skip_instance_cache or not getattr(options.get("fs"), "cachable", True)
        variables = {name: os.environ.get(name) for name in os.environ if _is_a_setting(name.upper())}
        # Objects that print alike, such as two credentials, need not be alike.
        identities = [id(options.get(name)) for name in _OBJECTS if hasattr(options.get(name), "__dict__")]
        token = tokenize(cls, args, sorted(options.items()), sorted(variables.items()), identities)
        with forks.postponed:  # Also guards both maps. The first of a kind imports its vendor's library.
            if skip_instance_cache or (fs := _instances.get((cls, token))) is None:
                fs = super().__call__(*args, skip_instance_cache=True, **options)
                fs._fs_token_ = token
                fs.client.stats.share("" if skip_instance_cache else token)
            if not skip_instance_cache:
                _keep((cls, token), fs)
            if not is_async.get("asynchronous"):
                return fs
            from warmfs.filesystems.asynchronous import async_face_of  # asyncio is slow to import.

            return async_face_of(fs)


def shared_client(cls: type, options: dict[str, Any]) -> Any:
    """What a pickled client becomes."""
    return cls(**options).client


def _keep(key: tuple[type, str], fs: Any) -> None:
    _instances[key] = _latest[key] = fs
    _latest.move_to_end(key)
    if len(_latest) > _MAX_KEPT:
        _latest.popitem(last=False)


def _is_a_setting(variable: str) -> bool:
    return variable.startswith(_PREFIXES) or variable.endswith(_SUFFIXES)


def forget_instances(cls: type) -> None:
    with forks.postponed:
        for key in [key for key in _instances if issubclass(key[0], cls)]:
            _instances.pop(key, None)
            _latest.pop(key, None)
