"""An object's content headers and user metadata, in the terms of no one service, for copies between them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from warmfs.errors import logger
from warmfs.stores.base import Attributes
from warmfs.stores.rest.formats import parse_header_value

CONTENT_HEADERS = (
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
)
_NO_TYPES = ("application/octet-stream", "binary/octet-stream")  # The target's name may tell more.
_SPARE_BYTES = 128  # For the metadata that warmfs adds.


class Labels(NamedTuple):
    version: str
    headers: Mapping[str, str]  # By their names in `CONTENT_HEADERS`.
    metadata: Mapping[str, str]


class LabelRules(NamedTuple):
    """How one service takes them."""

    fields: Mapping[str, str]  # The attribute of each content header.
    parse_metadata: Callable[[object], Attributes]
    max_metadata_bytes: int

    def attributes(self, labels: Labels, url: str) -> Attributes:
        """What the service would refuse is left out, and logged."""
        attributes: dict[str, Any] = {}
        metadata, lost, room = {}, [], self.max_metadata_bytes - _SPARE_BYTES
        for name, text in labels.headers.items():
            if not _is_taken(parse_header_value, text):
                lost.append(name)
            elif text and text not in _NO_TYPES:
                attributes[self.fields[name]] = text
        for name, text in labels.metadata.items():
            size = len(f"{name}{text}".encode(errors="replace"))
            if size <= room and _is_taken(self.parse_metadata, {name: text}):
                metadata[name], room = text, room - size
            else:
                lost.append(name)
        if lost:
            logger.warning("The store cannot take the source's %s for %r", ", ".join(map(repr, lost)), url)
        return {**attributes, **(self.parse_metadata(metadata) if metadata else {})}


def content_headers_in(headers: Mapping[str, str]) -> dict[str, str]:
    """Some servers store `aws-chunked`, which only says how the upload was sent."""
    found = {name: headers[name] for name in CONTENT_HEADERS if name in headers}
    codings = [each.strip() for each in found.get("content-encoding", "").split(",")]
    return found | {"content-encoding": ", ".join(each for each in codings if each != "aws-chunked")}


def _is_taken(parse: Callable[[object], object], value: object) -> bool:
    try:
        parse(value)
    except ValueError:
        return False
    return True
