"""Joining objects."""

from tools.gcs_fake import access
from tools.gcs_fake.conditions import Conditions
from tools.gcs_fake.content import Content
from tools.gcs_fake.messages import Request, Response, invalid, required, whole_number
from tools.gcs_fake.resources import object_resource
from tools.gcs_fake.service import Service
from tools.gcs_fake.storage import Bucket, StoredObject
from tools.gcs_fake.targets import Target

_MOST_SOURCES = 32


def compose(service: Service, request: Request, bucket_name: str, name: str) -> Response:
    bucket = access.open_bucket(
        service, request, bucket_name, "storage.objects.create", "storage.objects.get"
    )
    body = request.json()
    resource, entries = body.get("destination") or {}, body.get("sourceObjects")
    if not entries:
        raise required("sourceObjects")
    if not isinstance(resource, dict) or not isinstance(entries, list):
        raise invalid("destination must be an object, and sourceObjects a list.")
    if len(entries) > _MOST_SOURCES:
        raise invalid(f"{len(entries)} source components exceed the maximum ({_MOST_SOURCES}).")
    target = Target.of(request, bucket, name, resource, acl_parameter="destinationPredefinedAcl")
    with service.lock:
        sources = [_source(bucket, entry) for entry in entries]
        target.storage_class = resource.get("storageClass") or sources[0].storage_class
        if any(source.storage_class != target.storage_class for source in sources):
            raise invalid("The sources and the destination must have the same storage class.")
        spent = {source.generation: source for source in sources if body.get("deleteSourceObjects")}
        for source in spent.values():
            access.require(service, "storage.objects.delete")
            source.check_removable(service.now())
        content = Content.composed([source.content for source in sources])
        content.verify(resource, request.headers.get("x-goog-hash", ""))
        target.check(service)
        for source in spent.values():
            if source is not bucket.live(name):  # That one is replaced instead.
                bucket.erase(source)
        stored = target.write(service, content)
    return request.reply(object_resource(stored, request))


def _source(bucket: Bucket, entry: object) -> StoredObject:
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
        raise required("sourceObjects.name")
    source = bucket.find(entry["name"], whole_number(entry.get("generation"), "generation"))
    wanted = (entry.get("objectPreconditions") or {}).get("ifGenerationMatch")
    Conditions(whole_number(wanted, "ifGenerationMatch")).check(source)
    return source
