"""The names in a run's folder, as docs/checkpoint-format.md has them. Any other name is someone else's."""

import re
import secrets
from collections.abc import Iterable

import xxhash

from warmfs.checkpoint.manifest import ATTEMPT, SHARD_NAME, Shard
from warmfs.client import validator_of

MANIFEST = "manifest.json"
TEMP_TAG = "c4ec4901"  # Starts the names of the hidden files in which some stores stage our writes.
LAST_STEP = 10**18
NOTICE_START = ".warmfs-cleared-"

_STEP = "([0-9]{8}|[1-9][0-9]{8,18})"
_FOLDER_NAME = re.compile(f"step-{_STEP}")
_NOTICE_NAME = re.compile(rf"{re.escape(NOTICE_START)}{_STEP}-[0-9a-f]{{16}}")
_SCRATCH_NAME = re.compile(rf"(?:probe|rewound)-{ATTEMPT}\.json")


def folder_name(step: int) -> str:
    return f"step-{step:08}"


def step_of_folder(base_name: str) -> int | None:
    return int(match[1]) if (match := _FOLDER_NAME.fullmatch(base_name)) else None


def notice_name(step: int) -> str:
    return f"{NOTICE_START}{step:08}-{secrets.token_hex(8)}"


def step_of_notice(base_name: str) -> int | None:
    return int(match[1]) if (match := _NOTICE_NAME.fullmatch(base_name)) else None


def new_attempt(replaced_version: str | None) -> str:
    """The name shows which manifest the attempt would replace, and so whether it can still commit."""
    return secrets.token_hex(12) + _version_tag(replaced_version)


def would_replace(attempt: str, version: str | None) -> bool:
    """With no version: whether the attempt commits by creating the manifest."""
    return attempt[24:] == _version_tag(version)


def shard_name(attempt: str, number: int) -> str:
    return f"shard-{attempt}-{number:05}.safetensors"


def scratch_name(kind: str) -> str:
    """For a "probe" or a "rewound" manifest. Its attempt can replace nothing, so retention clears it."""
    return f"{kind}-{new_attempt('')}.json"


def attempt_of(base_name: str) -> str | None:
    match = SHARD_NAME.fullmatch(base_name) or _SCRATCH_NAME.fullmatch(base_name)
    return match[1] if match else None


def attempts_of(attempt: str, shards: Iterable[Shard]) -> frozenset[str]:
    """Each rank of a distributed save writes under an attempt of its own."""
    return frozenset([attempt, *filter(None, (attempt_of(shard.name) for shard in shards))])


def step_of_shard(relative_name: str) -> int | None:
    folder, _, base_name = relative_name.partition("/")
    return step_of_folder(folder) if SHARD_NAME.fullmatch(base_name) else None


def _version_tag(version: str | None) -> str:
    return "" if version is None else "r" + xxhash.xxh32_hexdigest(validator_of(version).encode())
