import pytest

from integration.checkpoint.jobs import Jobs, start_launcher
from tools.fault_proxy import FaultProxy


@pytest.fixture(scope="session")
def training_launcher(request):
    with start_launcher(request.config.rootpath) as process:
        yield process


@pytest.fixture
def jobs(training_launcher, minio, tmp_path_factory):
    with FaultProxy(minio.endpoint) as proxy:
        yield Jobs(training_launcher, minio, proxy, tmp_path_factory)
