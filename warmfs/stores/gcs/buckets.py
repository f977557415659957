"""What a bucket allows, asked once. Where the answer is withheld, the usual kind of bucket is assumed."""

from collections.abc import Mapping

from warmfs.stores.buckets import split_name
from warmfs.stores.gcs.client import Client, Request, Resource, bucket_path
from warmfs.stores.http.refusals import Refused

_NEEDED_TO_COMPOSE = ("storage.objects.delete", "storage.objects.get")


class Buckets:
    """Each question takes the name of anything in the bucket, which its errors then show."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._answers: dict[str, dict[str, Resource | None]] = {}  # By bucket, then by question.

    def is_hierarchical(self, name: str) -> bool:
        layout = self._ask(name, "/storageLayout") or {}
        return bool(layout.get("hierarchicalNamespace", {}).get("enabled"))

    def suits_composing(self, name: str) -> bool:
        """Whether temporary objects can be read back and deleted, and at no charge."""
        settings = self._ask(name, "") or {}
        if settings.get("retentionPolicy") or settings.get("defaultEventBasedHold") or is_cold(settings):
            return False
        answers = (self._ask(name, "/iam/testPermissions", {"permissions": p}) for p in _NEEDED_TO_COMPOSE)
        return all(answer is None or answer.get("permissions") for answer in answers)

    def forget(self, bucket: str) -> None:
        self._answers.pop(bucket, None)

    def _ask(self, name: str, path: str, query: Mapping[str, str] = {}) -> Resource | None:
        answers, question = self._answers.setdefault(split_name(name)[0], {}), f"{path} {query}"
        if question not in answers:
            try:
                answers[question] = self._client.call(Request("GET", name, bucket_path(name) + path, query))
            except Refused:
                answers[question] = None
        return answers[question]


def is_cold(resource: Resource) -> bool:
    """These classes bill for a month or more, however soon an object is deleted."""
    return resource.get("storageClass") in ("NEARLINE", "COLDLINE", "ARCHIVE")
