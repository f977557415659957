"""What an object's write id tells of a write, after any number of appends."""

import pytest

from warmfs.stores.write_ids import holds_write, new_write_id


def appended(write_id, count):
    for _ in range(count):
        write_id = new_write_id(write_id)
    return write_id


@pytest.mark.parametrize("before", [0, 1, 2, 15, 16, 40])
@pytest.mark.parametrize("start", [None, "0123456789abcdef" * 2])
def test_it_never_tells_wrong_and_tells_for_fourteen_appends(start, before):
    base = appended(start, before)
    ours = new_write_id(base)
    for count in range(50):
        may_not_tell = [None] if count > 14 and base else []
        assert holds_write(appended(ours, count), ours) in [True, *may_not_tell]
        assert holds_write(appended(base, count), ours) in [False, *may_not_tell]


@pytest.mark.parametrize("count", [0, 1, 2, 40])
def test_a_replaced_object_tells_nothing_of_an_append(count):
    assert holds_write(appended(None, count), appended(None, 2)) is None


@pytest.mark.parametrize("count", [0, 1, 2, 40])
def test_an_object_that_another_has_made_shows_that_ours_has_lost(count):
    assert holds_write(appended(None, count), new_write_id()) is False


def test_it_stays_short():
    assert len(appended(None, 1000)) < 150
