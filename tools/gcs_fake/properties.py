"""What a client may set on an object."""

from tools.gcs_fake.messages import Json, invalid

STORAGE_CLASSES = ("STANDARD", "NEARLINE", "COLDLINE", "ARCHIVE", "MULTI_REGIONAL", "REGIONAL")
HEADER_OF_PROPERTY = {
    "contentType": "Content-Type",
    "contentEncoding": "Content-Encoding",
    "contentDisposition": "Content-Disposition",
    "contentLanguage": "Content-Language",
    "cacheControl": "Cache-Control",
    "customTime": "x-goog-custom-time",
}
_OWNER = {"user-owner": "OWNER"}
PREDEFINED_ACLS = {
    "private": _OWNER,
    "projectPrivate": {**_OWNER, "project-owners-1": "OWNER", "project-viewers-1": "READER"},
    "bucketOwnerRead": {**_OWNER, "project-owners-1": "READER"},
    "bucketOwnerFullControl": {**_OWNER, "project-owners-1": "OWNER"},
    "authenticatedRead": {**_OWNER, "allAuthenticatedUsers": "READER"},
    "publicRead": {**_OWNER, "allUsers": "READER"},
}
_MOST_METADATA_BYTES = 8 * 1024


def edited(properties: Json, resource: Json) -> Json:
    """`properties` with the editable fields of `resource` laid over them. A null removes a field or a key."""
    result = dict(properties)
    for name in HEADER_OF_PROPERTY.keys() & resource.keys():
        value = result[name] = resource[name]
        if value is not None and not (isinstance(value, str) and value.isprintable()):
            raise invalid(f"Invalid value for {name}: {value!r}")
    if "metadata" in resource:
        result["metadata"] = _edited_metadata(properties.get("metadata", {}), resource["metadata"])
    return {name: value for name, value in result.items() if value}


def _edited_metadata(metadata: dict[str, str], changes: object) -> dict[str, str]:
    if changes is None:
        return {}
    if not isinstance(changes, dict) or any(isinstance(value, dict | list) for value in changes.values()):
        raise invalid("metadata must map keys to strings.")
    result = {key: str(value) for key, value in (metadata | changes).items() if value is not None}
    size = sum(len((key + value).encode(errors="replace")) for key, value in result.items())
    if size > _MOST_METADATA_BYTES:
        raise invalid(f"Custom metadata is limited to {_MOST_METADATA_BYTES} bytes.")
    return result
