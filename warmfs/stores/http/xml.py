"""XML as S3 and Azure send and expect it."""

import re
from collections.abc import Iterable
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape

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


def build(root: str, fields: Fields, namespace: str = "") -> memoryview:
    opening = f'{root} xmlns="{namespace}"' if namespace else root
    return memoryview(
        f'<?xml version="1.0" encoding="utf-8"?><{opening}>{_elements(fields)}</{root}>'.encode()
    )


def can_carry(text: str) -> bool:
    return not _NOT_IN_XML.search(text)


def _elements(fields: "str | Fields") -> str:
    if isinstance(fields, str):
        return escape(fields, {"\r": "&#13;", "\n": "&#10;"})  # Parsers rewrite bare line ends.
    return "".join(f"<{tag}>{_elements(content)}</{tag}>" for tag, content in fields)
