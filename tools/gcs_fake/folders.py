"""Calls about the folders of a hierarchical bucket."""

import itertools

from tools.gcs_fake import access, paging
from tools.gcs_fake.messages import ApiError, Request, Response, invalid
from tools.gcs_fake.names import check_object_name, parent_folders
from tools.gcs_fake.resources import folder_resource
from tools.gcs_fake.service import Service
from tools.gcs_fake.storage import Bucket


def insert(service: Service, request: Request, bucket_name: str) -> Response:
    with service.lock:
        bucket = _open(service, request, bucket_name, "storage.folders.create")
        name = request.json().get("name")
        check_object_name(name)
        name = _with_slash(name)
        if {"", ".", ".."} & set(name[:-1].split("/")):
            raise invalid(f"Invalid folder name: '{name}'")
        if name in bucket.folders:
            raise ApiError(409, "conflict", "The folder you tried to create already exists.")
        if not request.flag("recursive") and not bucket.folders.keys() >= set(parent_folders(name)[:-1]):
            raise ApiError(409, "conflict", "The parent folder does not exist.")
        bucket.add_folders(name, service.now())
        return request.reply(folder_resource(bucket, name))


def get(service: Service, request: Request, bucket_name: str, name: str) -> Response:
    with service.lock:
        bucket = _open(service, request, bucket_name, "storage.folders.get")
        return request.reply(folder_resource(bucket, _existing(bucket, name)))


def delete(service: Service, request: Request, bucket_name: str, name: str) -> Response:
    with service.lock:
        bucket = _open(service, request, bucket_name, "storage.folders.delete")
        name = _existing(bucket, name)
        others = itertools.chain(bucket.names, bucket.folders.keys() - {name})
        if any(other.startswith(name) for other in others):
            raise ApiError(409, "conflict", "The folder you tried to delete is not empty.")
        del bucket.folders[name]
    return Response(204)


def list_folders(service: Service, request: Request, bucket_name: str) -> Response:
    """The folder that the prefix names is listed too."""
    bucket = _open(service, request, bucket_name, "storage.folders.list")
    scope = [request.query.get(name, "") for name in ("prefix", "delimiter", "startOffset", "endOffset")]
    prefix, delimiter, start, end = scope
    if prefix != "" and not prefix.endswith("/"):
        raise invalid("The prefix must be empty or end with '/'.")
    if delimiter not in ("", "/"):
        raise invalid("The only delimiter is '/'.")

    def is_listed(name: str) -> bool:
        nested = delimiter and delimiter in name[len(prefix) : -1]
        return name.startswith(prefix) and not nested and start <= name and (not end or name < end)

    with service.lock:
        found = [((name, 0), name) for name in sorted(filter(is_listed, bucket.folders))]
        names, more = paging.page(service, request, (bucket_name, scope), lambda first: found, "pageSize")
        items = [folder_resource(bucket, name) for name in names]
    return request.reply(paging.listing("storage#folders", more, items=items))


def _open(service: Service, request: Request, bucket_name: str, permission: str) -> Bucket:
    bucket = access.open_bucket(service, request, bucket_name, permission)
    if not bucket.hierarchical:
        raise ApiError(409, "conflict", "The bucket does not support hierarchical namespace.")
    return bucket


def _existing(bucket: Bucket, name: str) -> str:
    if _with_slash(name) not in bucket.folders:
        raise ApiError(404, "notFound", "The folder does not exist.")
    return _with_slash(name)


def _with_slash(name: str) -> str:
    return name.removesuffix("/") + "/"
