"""Partial responses: `fields=items(name,metadata/owner),nextPageToken`."""

import re
from typing import Any

Selection = dict[str, "Selection"]  # An empty one selects everything.


def parse(text: str) -> Selection:
    if not text:
        return {}
    tokens = re.findall(r"[(),/]|[^(),/\s]+", text)[::-1]
    selection: Selection = {}
    _parse_list(tokens, selection)
    if tokens:
        raise ValueError(text)
    return selection


def select(value: Any, selection: Selection) -> Any:
    if not selection or "*" in selection:
        return value
    if isinstance(value, list):
        return [select(item, selection) for item in value]
    if isinstance(value, dict):
        return {name: select(item, selection[name]) for name, item in value.items() if name in selection}
    return value


def _parse_list(tokens: list[str], into: Selection) -> None:
    _parse_field(tokens, into)
    while _take(tokens, ","):
        _parse_field(tokens, into)


def _parse_field(tokens: list[str], into: Selection) -> None:
    if not tokens or tokens[-1] in "(),/":
        raise ValueError("A name is missing")
    inner = into.setdefault(tokens.pop(), {})
    if _take(tokens, "/"):
        _parse_field(tokens, inner)
    elif _take(tokens, "("):
        _parse_list(tokens, inner)
        if not _take(tokens, ")"):
            raise ValueError("A bracket is left open")


def _take(tokens: list[str], wanted: str) -> bool:
    return tokens[-1:] == [wanted] and bool(tokens.pop())
