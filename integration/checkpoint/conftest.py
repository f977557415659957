import pytest

from integration.checkpoint.jobs import Jobs, start_launcher
from tools.fault_proxy import FaultProxy


@pytest.fixture
def torch():
    import torch  # Not at the top: `make test` collects this file without PyTorch.

    torch.manual_seed(0)
    return torch


@pytest.fixture(scope="session")
def training_launcher(request):
    with start_launcher(request.config.rootpath) as process:
        yield process


@pytest.fixture
def jobs(training_launcher, minio, tmp_path_factory):
    with FaultProxy(minio.endpoint) as proxy:
        yield Jobs(training_launcher, minio, proxy, tmp_path_factory)
