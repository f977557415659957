from pathlib import Path

import pytest

from tests.helpers import MIB, random_bytes


@pytest.mark.not_on("gcs_folders", "gcs_resumable", "nginx_tls")
def test_the_disk_tier_serves_each_version_to_later_clients(site, rival, root, tmp_path):
    path = f"{root}/data.bin"
    for seed in range(2):
        rival.pipe(path, data := random_bytes(MIB + 100 + seed, seed))
        site.client(cache_dir=tmp_path).prefetch(path)
        for ttl, requests in [(0, 1), ("inf", 0)]:
            fs = site.client(cache_dir=tmp_path, metadata_ttl=ttl)
            assert fs.cat_file(path) == data
            assert (fs.stats().bytes_fetched, fs.stats().requests) == (0, requests)
        with fs.local_path(path) as local:
            assert Path(local).read_bytes() == data
