"""Entries, from a blob's headers and from listings."""

import errno
from collections.abc import Mapping
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from warmfs.errors import os_error
from warmfs.stores.azure.attributes import METADATA
from warmfs.stores.base import Entry, Page, implied_directory
from warmfs.stores.http.headers import to_seconds, to_version

_MARKS = ("hdi_isfolder", "is_directory")  # The second is from old releases of adlfs.


def to_entry(name: str, size: int, headers: Mapping[str, str]) -> Entry:
    version = to_version(headers.get("ETag"))
    if not version:
        raise os_error(
            errno.EIO, f"az://{name}", "The reply has no ETag; is the endpoint a Blob Storage API?"
        )
    is_marked = any(headers.get(METADATA + mark, "").lower() == "true" for mark in _MARKS)
    is_directory = headers.get("x-ms-resource-type") == "directory" or (is_marked and not size)
    return Entry(name, size, version, to_seconds(headers.get("Last-Modified")), is_directory)


def head_entry(name: str, headers: Mapping[str, str]) -> Entry:
    return to_entry(name, int(headers.get("Content-Length", "0")), headers)


def refuse_unfinished_copy(name: str, headers: Mapping[str, str]) -> None:
    """Such a blob exists, and is empty."""
    status = headers.get("x-ms-copy-status", "success")
    if status in ("pending", "failed", "aborted"):
        cause = f"The blob is the target of a copy that is {status}, so it has no content"
        raise os_error(errno.EBUSY if status == "pending" else errno.EIO, f"az://{name}", cause)


def blob_page(listing: Element, container: str) -> Page:
    entries = [
        _listed(item, container) for item in listing.iterfind("Blobs/*") if item.tag.startswith("Blob")
    ]
    return Page(entries, listing.findtext("NextMarker") or None)


def container_page(listing: Element) -> Page:
    entries = [
        Entry(
            item.findtext("Name", ""), mtime=to_seconds(item.findtext("*/Last-Modified")), is_directory=True
        )
        for item in listing.iterfind("Containers/Container")
    ]
    return Page(entries, listing.findtext("NextMarker") or None)


def _listed(item: Element, container: str) -> Entry:
    key = item.findtext("Name", "")
    is_encoded = item.find("Name[@Encoded='true']") is not None
    name = f"{container}/{unquote(key) if is_encoded else key}"
    version, mtime = (
        to_version(item.findtext("Properties/Etag")),
        to_seconds(item.findtext("*/Last-Modified")),
    )
    if item.tag == "BlobPrefix":  # In a hierarchical namespace it is a real directory, and has properties.
        return implied_directory(name[:-1])._replace(version=version, mtime=mtime, is_implied=not version)
    if name.endswith("/"):
        return Entry(name[:-1], mtime=mtime, is_directory=True)
    size = int(item.findtext("Properties/Content-Length") or 0)
    is_marked = any(
        mark.tag.lower() in _MARKS and (mark.text or "").lower() == "true"
        for mark in item.iterfind("Metadata/*")
    )
    is_directory = item.findtext("Properties/ResourceType") == "directory" or (is_marked and not size)
    return Entry(name, size, version, mtime, is_directory)
