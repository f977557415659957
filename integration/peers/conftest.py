import pytest

from integration.peers.pairs import SERVERS, Pair


@pytest.fixture(scope="session")
def pair(request):
    """Parametrised indirectly, with the peer's name."""
    return Pair(request.param, request.getfixturevalue(SERVERS[request.param]))
