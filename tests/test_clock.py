import pickle

from freezegun import freeze_time

import warmfs
from tests.helpers import in_threads
from warmfs.clock import SYSTEM_CLOCK


def test_a_fake_clock_moves_when_set_or_slept_on():
    clock = warmfs.FakeClock(0)
    clock.set_now_seconds(2)
    clock.sleep(0.5)
    assert clock.now_seconds() == 2.5
    assert pickle.loads(pickle.dumps(clock)).now_seconds() == 2.5


def test_the_system_clock_follows_freezegun_on_any_thread():
    with freeze_time("1970-01-02") as frozen:
        assert SYSTEM_CLOCK.now_seconds() == 86400
        frozen.tick(5)
        assert in_threads(1, lambda _: SYSTEM_CLOCK.now_seconds()) == [86405]
