"""The same random calls give the same results on warmfs and on its peers, but for the named differences.

Set PEER_SEEDS to run more sequences than CI has time for.
"""

import os
from random import Random

import pytest

from integration.peers.pairs import SERVERS
from integration.peers.sequences import first_state, next_call
from integration.peers.tolerances import reconcile

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:Append mode 'a' is not supported")]

SEEDS = int(os.environ.get("PEER_SEEDS", "2"))
CALLS = 30


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("pair", SERVERS, indirect=True)
def test_a_random_sequence_gives_the_same_results(pair, seed):
    random = Random(f"{pair.peer} {seed}")
    pair.start(first_state(random))
    equal_successes = 0
    for number in range(CALLS):
        case = pair.compare(next_call(random, pair.state))
        _, is_explained = reconcile(case)
        assert is_explained, f"Call {number}: {case.call}\non {case.before}\n{case.here=}\n{case.there=}"
        equal_successes += case.here == case.there and not isinstance(case.here.result, type)
    assert equal_successes >= CALLS / 3, "Too many calls failed on both sides, or were excused"
