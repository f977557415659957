"""Servers, a fault proxy and the benchmark. Importing this keeps cloud libraries off metadata addresses."""

import os

_NO_METADATA = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
}
_users_own = {name: os.environ[name] for name in _NO_METADATA if name in os.environ}
os.environ.update(_NO_METADATA)


def allow_cloud() -> None:
    """For a user who has named a real bucket, and whose credentials may be the machine's."""
    for name in _NO_METADATA:
        del os.environ[name]
    os.environ.update(_users_own)
