"""Servers start on first use. One that is missing fails its tests."""

import uuid

import botocore.session
import pytest

from tools import servers


def vendor_client(endpoint):
    """Amazon's own client, to see the bucket without warmfs."""
    return botocore.session.Session().create_client("s3", endpoint_url=endpoint)


class Bucket:
    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.name = f"warmfs-{uuid.uuid4().hex[:12]}"
        self.client = vendor_client(endpoint)
        self.client.create_bucket(Bucket=self.name)

    def pending_uploads(self, prefix=""):
        uploads = self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
        return [upload["Key"] for upload in uploads if upload["Key"].startswith(prefix)]

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]


@pytest.fixture(scope="session")
def moto():
    with servers.moto() as endpoint:
        yield Bucket(endpoint)


@pytest.fixture(scope="session")
def minio():
    with servers.minio() as endpoint:
        yield Bucket(endpoint)
