"""Deleting keys, in batches where XML can carry them."""

from collections.abc import Sequence

from warmfs.stores.base import Entry
from warmfs.stores.http.retries import Transient
from warmfs.stores.s3 import documents
from warmfs.stores.s3.addressing import has_dot_segments, split_name
from warmfs.stores.s3.client import Client, Refused, Request, as_os_errors
from warmfs.stores.s3.refusals import Refusal
from warmfs.stores.s3.writing import checksum_header


def delete_objects(client: Client, files: Sequence[Entry]) -> None:
    batches: dict[str, list[Entry]] = {}
    for file in files:
        if (len(files) > 1 or has_dot_segments(file.name)) and documents.fits_in_xml(file.name):
            batches.setdefault(split_name(file.name)[0], []).append(file)
        else:
            _delete_one(client, file)
    for bucket, batch in batches.items():
        _delete_batch(client, bucket, batch)


def _delete_one(client: Client, file: Entry) -> None:
    headers = (
        {"If-Match": documents.to_etag(file.version)} if file.version and client.endpoint.is_amazon else {}
    )
    with as_os_errors(file.name):
        try:
            client.call(Request("DELETE", file.name, headers=headers))
        except Refused as refused:
            if not refused.refusal.is_missing_object:
                raise


def _delete_batch(client: Client, bucket: str, files: Sequence[Entry]) -> None:
    remaining = {split_name(file.name)[1]: file for file in files}
    refused: dict[str, Refusal] = {}

    def describe(key: str) -> documents.Fields:
        version = remaining[key].version
        # Other stores ignore the condition, or refuse the whole request for it.
        condition = [("ETag", documents.to_etag(version))] if version and client.endpoint.is_amazon else []
        return [("Key", key), *condition]

    def attempt() -> None:
        nonlocal remaining
        body = documents.build(
            "Delete", [*(("Object", describe(key)) for key in remaining), ("Quiet", "true")]
        )
        headers = checksum_header(body, crc32c=False) | {"Content-Type": "application/xml"}
        answer = client.call_once(Request("POST", bucket, {"delete": ""}, headers, body, ("DeleteResult",)))
        errors = {
            error.findtext("Key", ""): Refusal.read(200, error) for error in answer.document.iter("Error")
        }
        again = {key for key, refusal in errors.items() if refusal.is_transient and key in remaining}
        refused.update({key: r for key, r in errors.items() if key not in again and not r.is_missing_object})
        remaining = {key: remaining[key] for key in again}
        for key in again:
            raise Transient(f"{errors[key]} for {key!r}")

    with as_os_errors(bucket):
        client.retries("Deleting", bucket).run(attempt)
    for key, refusal in refused.items():
        error = refusal.to_error(f"{bucket}/{key}")
        if len(refused) > 1:
            error.add_note(f"{len(refused) - 1} more objects were not deleted")
        raise error
