"""Uploads in one request."""

from tools.gcs_fake import access, mime
from tools.gcs_fake.content import Content
from tools.gcs_fake.messages import Json, Request, Response, invalid, json_object
from tools.gcs_fake.resources import object_resource
from tools.gcs_fake.service import Service
from tools.gcs_fake.storage import Bucket
from tools.gcs_fake.targets import Target


def media(service: Service, request: Request, bucket_name: str) -> Response:
    bucket = access.open_bucket(service, request, bucket_name, "storage.objects.create")
    target = upload_target(request, bucket, {}, request.headers.get("content-type"))
    return store(service, request, target, Content.of(request.body), {})


def multipart(service: Service, request: Request, bucket_name: str) -> Response:
    bucket = access.open_bucket(service, request, bucket_name, "storage.objects.create")
    parts = mime.split(request, "multipart/related")
    if len(parts) != 2:
        raise invalid(f"A multipart upload has 2 parts, not {len(parts)}.")
    description, data = parts
    if not description.headers.get("content-type", "").lower().startswith("application/json"):
        raise invalid("The first part must be application/json.")
    resource = json_object(bytes(description.body))
    target = upload_target(request, bucket, resource, data.headers.get("content-type"))
    return store(service, request, target, Content.of(data.body), resource)


def upload_target(request: Request, bucket: Bucket, resource: Json, content_type: str | None) -> Target:
    resource = {
        **resource,
        "contentType": resource.get("contentType") or content_type or "application/octet-stream",
        "contentEncoding": request.query.get("contentEncoding") or resource.get("contentEncoding"),
    }
    return Target.of(request, bucket, request.query.get("name") or resource.get("name"), resource)


def store(service: Service, request: Request, target: Target, content: Content, resource: Json) -> Response:
    content.verify(resource, request.headers.get("x-goog-hash", ""))
    return request.reply(object_resource(target.write(service, content), request))
