"""Servers, a fault proxy and the benchmark. Importing this keeps cloud libraries off metadata addresses."""

import os

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", AZURE_TOKEN_CREDENTIALS="EnvironmentCredential"
)
