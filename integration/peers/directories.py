"""A new directory in a bucket, read and set through the vendor's client."""

import uuid

_AZURE_MARKER = {"hdi_isfolder": "true"}


class Directory:
    def __init__(self, bucket):
        self._bucket, self._prefix = bucket, f"{uuid.uuid4().hex[:12]}/"
        self._downloaded = {}
        self.path = f"{bucket.name}/{self._prefix[:-1]}"
        self.state = {}

    def refresh(self):
        self.state = {
            key.removeprefix(self._prefix): self._content(key, version) for key, version in self._listing()
        }

    def become(self, state):
        for name in self.state.keys() - state.keys():
            self._delete(self._prefix + name)
        for name, data in state.items() - self.state.items():
            self._put(self._prefix + name, data)
        self.state = state

    def _content(self, key, version):
        if (key, version) not in self._downloaded:
            self._downloaded[key, version] = self._bucket.get(self._stored_name(key)).data
        return self._downloaded[key, version]

    def _listing(self):
        bucket = self._bucket
        if bucket.protocol == "s3":
            page = bucket.client.list_objects_v2(Bucket=bucket.name, Prefix=self._prefix)
            return [(item["Key"], item["ETag"]) for item in page.get("Contents", [])]
        if bucket.protocol == "gs":
            return [(blob.name, blob.generation) for blob in bucket.bucket.list_blobs(prefix=self._prefix)]
        blobs = bucket.client.list_blobs(self._prefix, include=["metadata"])
        return [(blob.name + "/" * ("hdi_isfolder" in (blob.metadata or {})), blob.etag) for blob in blobs]

    def _stored_name(self, key):
        """Azure tells a marker by its metadata, not by a slash."""
        return key.removesuffix("/") if self._bucket.protocol == "az" else key

    def _put(self, key, data):
        name = self._stored_name(key)
        self._bucket.put(name, data, metadata=None if name == key else _AZURE_MARKER)

    def _delete(self, key):
        bucket = self._bucket
        if bucket.protocol == "s3":
            bucket.client.delete_object(Bucket=bucket.name, Key=key)
        elif bucket.protocol == "gs":
            bucket.bucket.delete_blob(key)
        else:
            bucket.client.delete_blob(self._stored_name(key))
