"""An environment in which nothing can reach a real cloud."""

import os

KEY = "testkey"
SECRET = "testsecret"
NOWHERE = "http://127.0.0.1:1"


def isolate() -> None:
    """Replace the user's cloud settings with dummy credentials and an endpoint at which nothing listens."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "WARMFS_")) and name != "AWS_EC2_METADATA_DISABLED":
            del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=NOWHERE,
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
    )
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(
        filter(None, [bypassed, "127.0.0.1,localhost"])
    )
