import pytest

import warmfs
from tests.helpers import KIB, random_bytes
from tools.fault_proxy import FaultProxy

pytestmark = pytest.mark.full


class Samples:
    def __init__(self, fs, paths):
        self.fs, self.paths = fs, paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with self.fs.open(self.paths[index]) as file:
            return self.paths[index], file.read()


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_the_second_epoch_fetches_no_data(minio, tmp_path, start_method):
    import torch

    sizes = [100 * KIB] * 22 + [2500 * KIB] * 2
    files = {f"{minio.name}/{tmp_path.name}/{n}": random_bytes(size, n) for n, size in enumerate(sizes)}
    direct = warmfs.filesystem("s3", **minio.options())
    direct.pipe(files)
    with FaultProxy(minio.endpoint) as proxy:
        fs = warmfs.filesystem("s3", **minio.options(proxy.url), cache_dir=tmp_path)
        loader = torch.utils.data.DataLoader(
            Samples(fs, list(files)),
            batch_size=None,
            collate_fn=tuple,
            shuffle=True,
            generator=torch.Generator().manual_seed(0),
            num_workers=2,
            multiprocessing_context=start_method,
        )
        assert dict(loader) == files
        assert proxy.methods().count("GET") >= len(files)
        proxy.reset()
        assert dict(loader) == files
        assert proxy.methods() == ["HEAD"] * len(files)
    direct.rm(list(files))
