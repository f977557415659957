"""The XML that S3 sends and expects."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from urllib.parse import unquote_plus
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape

from warmfs.stores.base import Entry, Page, implied_directory
from warmfs.stores.http.retries import Transient

_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")

Fields = Iterable[tuple[str, "str | Fields"]]


def parse(body: bytes) -> Element | None:
    """The document without its namespaces, or None if it is not XML."""
    try:
        root = ElementTree.fromstring(body.lstrip())  # Slow operations send spaces first.
    except ElementTree.ParseError:
        return None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def build(root: str, fields: Fields) -> memoryview:
    return memoryview(f'<{root} xmlns="{_NAMESPACE}">{_elements(fields)}</{root}>'.encode())


def _elements(fields: "str | Fields") -> str:
    if isinstance(fields, str):
        return escape(fields, {"\r": "&#13;", "\n": "&#10;"})  # Parsers rewrite bare line ends.
    return "".join(f"<{tag}>{_elements(content)}</{tag}>" for tag, content in fields)


def fits_in_xml(text: str) -> bool:
    return not _NOT_IN_XML.search(text)


def to_version(etag: str | None) -> str:
    """Servers differ on quoting an ETag, even between their own headers and listings."""
    return (etag or "").removeprefix("W/").strip('"')


def to_etag(version: str) -> str:
    return f'"{version}"'


def object_page(listing: Element, bucket: str) -> Page:
    decode = unquote_plus if listing.findtext("EncodingType") == "url" else str
    entries = []
    for item in listing.iterfind("Contents"):
        name = f"{bucket}/{decode(item.findtext('Key', ''))}"
        mtime = _seconds(item.findtext("LastModified"))
        if name.endswith("/"):
            entries.append(Entry(name[:-1], mtime=mtime, is_directory=True))
        else:
            entries.append(
                Entry(name, int(item.findtext("Size", "0")), to_version(item.findtext("ETag")), mtime)
            )
    for prefix in listing.iterfind("CommonPrefixes/Prefix"):
        entries.append(implied_directory(f"{bucket}/{decode(prefix.text or '')}".removesuffix("/")))
    if listing.findtext("IsTruncated") != "true":
        return Page(entries)
    if token := listing.findtext("NextContinuationToken"):
        return Page(entries, token)
    raise Transient("the listing is incomplete and has no token to continue from", attempts=1)


def bucket_page(listing: Element, prefix: str) -> Page:
    buckets: Sequence[Element] = listing.findall("Buckets/Bucket")
    entries = [
        Entry(name, mtime=_seconds(bucket.findtext("CreationDate")), is_directory=True)
        for bucket in buckets
        if (name := bucket.findtext("Name", "")).startswith(prefix)
    ]
    return Page(entries, listing.findtext("ContinuationToken") or None)


def _seconds(timestamp: str | None) -> float | None:
    """Whole seconds, so that a listing agrees with the Last-Modified header."""
    return float(int(datetime.fromisoformat(timestamp).timestamp())) if timestamp else None
