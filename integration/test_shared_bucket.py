import re
import subprocess
import sys

import pytest

from integration.buckets import S3Bucket


@pytest.mark.full
@pytest.mark.timeout(600)
def test_two_conformance_runs_share_one_bucket_and_leave_it_empty(request, minio, monkeypatch, tmp_path):
    bucket = S3Bucket(minio.endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.endpoint)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--cloud-path=s3://{bucket.name}/ci",
    ]
    runs = [
        subprocess.Popen(
            [*command, f"--basetemp={tmp_path / name}", "-k", chosen],
            cwd=request.config.rootpath,
            stdout=subprocess.PIPE,
            text=True,
        )
        for name, chosen in [("all", ""), ("quick", "not glob_edge_cases")]
    ]
    for run, output, least in zip(runs, [run.communicate()[0] for run in runs], (300, 200), strict=True):
        assert run.returncode == 0, output
        assert int(re.search(r"(\d+) passed", output)[1]) > least
    assert (bucket.keys(), bucket.pending_uploads()) == ([], [])
