"""The formats of requests and replies: XML, and headers with their checksums, ETags and times.

Users' text is checked here on its way into a header, and escaped on its way into XML.
"""

import base64
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from urllib.parse import parse_qsl, quote, unquote_plus, urlencode
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from warmfs.errors import shortened
from warmfs.options import Parser, parse_mapping
from warmfs.runtime.hashing import md5_of

_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_CONTROL = re.compile(rb"[\x01-\x08\x0b\x0c\x0e-\x1f]|&#x0*(1?[0-9a-fA-F]);|&#0*([12]?\d|3[01]);")
_STAND_INS = 0xFDD0  # Unicode keeps 32 code points from here for a program's inner use.
_FROM_STAND_INS = {_STAND_INS + code: code for code in range(32)}
# Parsers rewrite bare line ends, and for XML 1.1 the last two are such.
_LINE_ENDS = {end: f"&#{ord(end)};" for end in "\r\n\x85\u2028"}
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", **_LINE_ENDS})

XmlFields = Iterable[tuple[str, "str | XmlFields"]]


def parse_header_value(value: object) -> str:
    """It may be a secret, so errors do not repeat it."""
    if not isinstance(value, str):
        raise ValueError(f"expected text, not {type(value).__name__}")
    if not (value.strip().isascii() and value.strip().isprintable()):
        raise ValueError(
            "a header takes one line of ASCII; encode the text first, as urllib.parse.quote does"
        )
    return value.strip()


def parse_headers(value: object, prefix: str = "") -> dict[str, str]:
    """The names come back in lower case, after `prefix`."""
    headers = {}
    for name, text in parse_mapping(value).items():
        if not isinstance(name, str) or not _TOKEN.fullmatch(name):
            shown = shortened(re.sub(":.+", ":...", name, flags=re.DOTALL)) if isinstance(name, str) else name
            raise ValueError(f"{shown!r} cannot be the name of a header; use ASCII without spaces or colons")
        try:
            headers[prefix + name.lower()] = parse_header_value(text)
        except ValueError as error:
            raise ValueError(f"in {name!r}: {error}") from None
    return headers


def as_header(name: str) -> Parser:
    """The parser of an option that is sent as it is."""
    return lambda value: {name: parse_header_value(value)}


def basic_auth(user: str, password: str) -> dict[str, str]:
    if re.search(r"[\ud800-\udfff]", user + password):  # A UnicodeEncodeError would carry the password.
        raise ValueError("the user and password must be valid Unicode")
    return {"authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


def with_prefix(prefix: str, headers: Mapping[str, str]) -> dict[str, str]:
    """The headers whose names start so, by the rest of their names."""
    return {name[len(prefix) :]: text for name, text in headers.items() if name.lower().startswith(prefix)}


async def content_md5(*pieces: memoryview) -> str:
    return base64.b64encode(await md5_of(*pieces)).decode()


def encode_crc32c(checksum: int) -> str:
    return base64.b64encode(checksum.to_bytes(4)).decode()


def decode_crc32c(text: str) -> int:
    return int.from_bytes(base64.b64decode(text))


def to_version(etag: str | None) -> str:
    """Servers differ on quoting an ETag, even between their own headers and listings."""
    return (etag or "").removeprefix("W/").strip('"')


def to_etag(version: str) -> str:
    return f'"{version}"'


def whole_seconds(timestamp: str | None) -> float | None:
    """Without the fraction, so that a listing agrees with the Last-Modified header."""
    return float(int(datetime.fromisoformat(timestamp).timestamp())) if timestamp else None


def parse_xml(body: bytes) -> Element | None:
    """The document without its namespaces, or None if it is not plain XML."""
    if b"<!ENTITY" in body or b"\0" in body:  # Entities can swell to gigabytes, and UTF-16 would hide them.
        return None
    body = body.lstrip()  # Slow operations send spaces first.
    if (root := _parse(body)) is None and (root := _parse_with_controls(body)) is None:
        return None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def build_xml(root: str, fields: XmlFields, namespace: str = "") -> memoryview:
    opening = f'{root} xmlns="{namespace}"' if namespace else root
    return memoryview(
        f'<?xml version="1.0" encoding="utf-8"?><{opening}>{_elements(fields)}</{root}>'.encode()
    )


def fits_xml(text: str) -> bool:
    return not _NOT_IN_XML.search(text)


def key_decoder(listing: Element) -> Callable[[str], str]:
    """What gives the true keys of a listing, which the server may have percent-encoded."""
    return unquote_plus if listing.findtext("EncodingType") == "url" else str


def tags_as_header(document: Element) -> str:
    """An object's tags, in the form in which a write sets them."""
    tags = [(tag.findtext("Key", ""), tag.findtext("Value", "")) for tag in document.iterfind("TagSet/Tag")]
    return urlencode(tags, quote_via=quote)


def join_tags(*headers: str) -> str:
    """Of two tags with one key, the later wins."""
    return urlencode(dict(parse_qsl("&".join(headers), keep_blank_values=True)), quote_via=quote)


def _parse(body: bytes) -> Element | None:
    try:
        return ElementTree.fromstring(body)
    except (ElementTree.ParseError, LookupError, ValueError):  # The last two are for strange encodings.
        return None


def _parse_with_controls(body: bytes) -> Element | None:
    """S3 repeats a key in errors and results, even one with characters that XML 1.0 forbids."""
    root = _parse(_CONTROL.sub(_stand_in, body))
    for element in () if root is None else root.iter():
        element.text = element.text and element.text.translate(_FROM_STAND_INS)
    return root


def _stand_in(control: re.Match[bytes]) -> bytes:
    code = int(control[1], 16) if control[1] else int(control[2]) if control[2] else ord(control[0])
    return chr(_STAND_INS + code).encode()


def _elements(fields: "str | XmlFields") -> str:
    if isinstance(fields, str):
        return fields.translate(_ESCAPES)
    return "".join(f"<{tag}>{_elements(content)}</{tag}>" for tag, content in fields)
