"""Putting the data in a real bucket, and taking it away again."""

import contextlib
import os
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import botocore.session

from tools.bench.data import PIECES
from tools.bench.sites import Site


def upload(site: Site, folder: Path, sets: Iterable[str]) -> None:
    names = [name for each in {"tiny", *sets} for name in (PIECES if each == "pieces" else [each])]
    targets = [f"{site.root}/{name}" for name in names]
    site.s3fs().put([str(folder / name) for name in names], targets, batch_size=16)


@contextlib.contextmanager
def borrowed(url: str) -> Iterator[Site]:
    """A new prefix under `url`, removed afterwards with whatever an interrupted run left there."""
    bucket, _, prefix = url.removeprefix("s3://").strip("/").partition("/")
    prefix = f"{prefix}/warmfs-bench-{uuid.uuid4().hex}".lstrip("/")
    session = botocore.session.get_session()
    client = session.create_client("s3")
    headers = client.head_bucket(Bucket=bucket)["ResponseMetadata"]["HTTPHeaders"]
    region = headers.get("x-amz-bucket-region") or client.meta.region_name
    client = session.create_client("s3", region)
    _export_credentials(session)
    print(f"Working in s3://{bucket}/{prefix}", file=sys.stderr)
    try:
        yield Site("bucket", client.meta.endpoint_url, f"{bucket}/{prefix}", region)
    finally:
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{prefix}/"):
            if keys := [{"Key": entry["Key"]} for entry in page.get("Contents", ())]:
                for failure in client.delete_objects(Bucket=bucket, Delete={"Objects": keys}).get(
                    "Errors", ()
                ):
                    print(f"Could not remove {failure['Key']}: {failure['Message']}", file=sys.stderr)
        for pending in client.list_multipart_uploads(Bucket=bucket, Prefix=f"{prefix}/").get("Uploads", ()):
            client.abort_multipart_upload(Bucket=bucket, Key=pending["Key"], UploadId=pending["UploadId"])


def _export_credentials(session: botocore.session.Session) -> None:
    """Not every peer reads profiles or single sign-on, but all read the environment."""
    key, secret, token, *_ = session.get_credentials().get_frozen_credentials()
    os.environ.update(AWS_ACCESS_KEY_ID=key, AWS_SECRET_ACCESS_KEY=secret)
    if token:
        os.environ["AWS_SESSION_TOKEN"] = token
