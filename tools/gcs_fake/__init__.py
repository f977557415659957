"""A strict Google Cloud Storage on loopback: no packaged server enforces conditions, checksums or recovery.

    with FakeGcs() as fake:
        fake.create_bucket("data")
        requests.get(f"{fake.url}/storage/v1/b/data/o")

It follows Google's documents, and has never been compared with the live service. Comments mark the guesses.
"""

from tools.gcs_fake.fake import FakeGcs

__all__ = ["FakeGcs"]
