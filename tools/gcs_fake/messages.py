"""Requests, responses and errors."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl

from tools.gcs_fake import fields

Json = dict[str, Any]
JSON_TYPE = "application/json; charset=UTF-8"


@dataclasses.dataclass
class Response:
    status: int
    headers: dict[str, str] = dataclasses.field(default_factory=dict)
    pieces: Sequence[bytes | memoryview] = ()
    chunked: bool = False


class ApiError(Exception):
    def __init__(self, status: int, reason: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        self.message = message
        self.headers = headers or {}

    def as_json(self) -> Response:
        detail = {"message": self.message, "domain": "global", "reason": self.reason}
        error = {"code": self.status, "message": self.message, "errors": [detail]}
        return self.with_body(JSON_TYPE, json.dumps({"error": error}, indent=2))

    def as_text(self) -> Response:
        return self.with_body("text/html; charset=UTF-8", self.message)

    def with_body(self, content_type: str, text: str) -> Response:
        if self.status == 304:
            return Response(304, self.headers)
        body = text.encode(errors="backslashreplace")
        return Response(self.status, {"Content-Type": content_type, **self.headers}, [body])


def invalid(message: str) -> ApiError:
    return ApiError(400, "invalid", message)


def required(what: str) -> ApiError:
    return ApiError(400, "required", f"Required parameter: {what}")


def whole_number(value: object, what: str) -> int | None:
    """The API's 64-bit integers travel as numbers or as strings."""
    if value is None:
        return None
    text = str(value)
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) < 2**63):
        raise ApiError(400, "invalidParameter", f"Invalid value for {what}: '{value}'.")
    return int(text)


def json_object(text: bytes) -> Json:
    try:
        parsed = json.loads(text) if text.strip() else None
    except ValueError:
        raise ApiError(400, "parseError", "Parse Error") from None
    if not isinstance(parsed, dict | None):
        raise ApiError(400, "parseError", "The body must be a JSON object.")
    return parsed or {}


@dataclasses.dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]  # Names in lower case.
    body: bytes = b""

    @property
    def path(self) -> str:
        """Still percent-encoded."""
        return self.target.partition("?")[0]

    @property
    def origin(self) -> str:
        """As the client sees it, which may be a proxy."""
        return f"http://{self.headers.get('host', '')}"

    @functools.cached_property
    def pairs(self) -> list[tuple[str, str]]:
        try:
            return parse_qsl(self.target.partition("?")[2], keep_blank_values=True, errors="strict")
        except UnicodeDecodeError:
            raise invalid("The query is not UTF-8.") from None

    @functools.cached_property
    def query(self) -> dict[str, str]:
        return dict(reversed(self.pairs))

    def number(self, name: str) -> int | None:
        return whole_number(self.query.get(name), name)

    def flag(self, name: str) -> bool:
        value = self.query.get(name, "false").lower()
        if value not in ("true", "false"):
            raise ApiError(400, "invalidParameter", f"Invalid boolean value for {name}: '{value}'.")
        return value == "true"

    def json(self) -> Json:
        if self.body and not self.headers.get("content-type", "").lower().startswith("application/json"):
            raise ApiError(400, "parseError", "The body must be sent as application/json.")
        return json_object(self.body)

    @functools.cached_property
    def selection(self) -> fields.Selection:
        try:
            return fields.parse(self.query.get("fields", ""))
        except ValueError:
            raise ApiError(400, "invalidParameter", "Invalid field selection.") from None

    def reply(self, resource: Json) -> Response:
        """A function in `resource` is called only if its field was asked for."""
        text = json.dumps(fields.select(resource, self.selection), default=lambda compute: compute())
        return Response(200, {"Content-Type": JSON_TYPE}, [text.encode()])
