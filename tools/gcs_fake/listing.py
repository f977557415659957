"""Listing objects."""

import bisect
import dataclasses
import functools
import heapq
import itertools
import operator
from collections.abc import Iterator

from tools.gcs_fake import access, paging
from tools.gcs_fake.messages import Json, Request, Response, invalid
from tools.gcs_fake.resources import object_resource
from tools.gcs_fake.service import Service
from tools.gcs_fake.storage import Bucket, StoredObject

_Entries = Iterator[tuple[paging.Position, StoredObject | str]]  # A string is a prefix.
_position = operator.itemgetter(0)


@dataclasses.dataclass(frozen=True)
class _Query:
    prefix: str
    delimiter: str
    start: str
    end: str
    trailing_delimiter: bool
    folders: bool
    versions: bool

    def covers(self, name: str) -> bool:
        return name.startswith(self.prefix) and self.start <= name and (not self.end or name < self.end)

    def common_prefix(self, name: str) -> str | None:
        found = name.find(self.delimiter, len(self.prefix)) if self.delimiter else -1
        return name[: found + len(self.delimiter)] if found >= 0 else None


def list_objects(service: Service, request: Request, bucket_name: str) -> Response:
    bucket = access.open_bucket(service, request, bucket_name, "storage.objects.list")
    query = _Query(
        *(request.query.get(name, "") for name in ("prefix", "delimiter", "startOffset", "endOffset")),
        *map(request.flag, ("includeTrailingDelimiter", "includeFoldersAsPrefixes", "versions")),
    )
    if query.folders and query.delimiter != "/":
        raise invalid("includeFoldersAsPrefixes is only supported with the delimiter '/'.")
    if request.query.get("matchGlob"):  # Ignoring it would give a wrong answer.
        raise invalid("This fake does not implement matchGlob.")
    entries, more = paging.page(
        service, request, (bucket_name, query), functools.partial(_entries, bucket, query)
    )
    prefixes = [entry for entry in entries if isinstance(entry, str)]
    items = [_item(entry, request) for entry in entries if not isinstance(entry, str)]
    return request.reply(paging.listing("storage#objects", more, prefixes=prefixes, items=items))


def _item(stored: StoredObject, request: Request) -> Json:
    hidden = ("crc32c", "md5Hash") if stored.kms_key else ()  # A listing does not decrypt them.
    return {name: value for name, value in object_resource(stored, request).items() if name not in hidden}


def _entries(bucket: Bucket, query: _Query, first: str) -> _Entries:
    merged = heapq.merge(_objects(bucket, query, first), _folders(bucket, query), key=_position)
    return (next(equals) for _, equals in itertools.groupby(merged, _position))


def _objects(bucket: Bucket, query: _Query, first: str) -> _Entries:
    names = bucket.names
    index = bisect.bisect_left(names, max(query.prefix, query.start, first))
    while index < len(names) and query.covers(name := names[index]):
        index += 1
        shown = [each for each in bucket.versions[name] if query.versions or each.noncurrent_since is None]
        common = query.common_prefix(name)
        if shown and common:
            yield (common, 0), common
            index = bisect.bisect_right(names, common, index, key=operator.itemgetter(slice(len(common))))
        if common is None or (query.trailing_delimiter and common == name):
            yield from (((name, each.generation), each) for each in shown)


def _folders(bucket: Bucket, query: _Query) -> _Entries:
    names = bucket.folders if query.folders else ()
    children = (name for name in names if query.covers(name) and query.common_prefix(name) == name)
    return (((name, 0), name) for name in sorted(children))
