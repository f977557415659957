import collections

import pytest

from warmfs.data.order import Order, Permutation, batches_by_worker, batches_in_turn


@pytest.mark.parametrize("count", [1, 2, 255, 256, 257, 5000])
def test_a_permutation_has_every_number_once(count):
    assert sorted(map(Permutation(count, 1, 2), range(count))) == list(range(count))


def test_the_order_never_changes_since_saved_states_refer_to_it():
    assert list(map(Permutation(10, 0, 0), range(10))) == [8, 3, 6, 0, 4, 2, 5, 7, 1, 9]


def test_every_number_may_come_anywhere():
    places = collections.Counter((n, Permutation(5, 0, epoch)(n)) for epoch in range(500) for n in range(5))
    assert len(places) == 25
    assert 65 < min(places.values()) <= max(places.values()) < 135


@pytest.mark.parametrize(("uneven", "lengths"), [("keep", [4, 3, 3]), ("drop", [3] * 3), ("pad", [4] * 3)])
def test_ranks_share_what_remains(uneven, lengths):
    whole = list(Order(13, 5, 1, 0, 0, 1, "keep").numbers(range(13)))
    orders = [Order(13, 5, 1, 3, rank, 3, uneven) for rank in range(3)]
    assert [order.length for order in orders] == lengths
    shares = [list(order.numbers(range(order.length))) for order in orders]
    assert [shares[n % 3][n // 3] for n in range(sum(lengths))] == (whole[3:] + whole)[: sum(lengths)]


def test_workers_take_batches_in_turn():
    assert list(batches_in_turn(3, 17, 3, 6)) == [3, 4, 5, 9, 10, 11, 15, 16]
    assert list(batches_in_turn(3, 17, 3, 6, skipped=4)) == [10, 11, 15, 16]


def test_a_loader_passes_over_workers_that_have_run_out():
    turns = [0, 1, 3, 0, 3, 0, 3, 3]
    for count in range(1, 9):
        taken = [turns[:count].count(worker) for worker in range(4)]
        assert batches_by_worker(count, [3, 1, 0, 4]) == (taken, (turns[count - 1] + 1) % 4)
    with pytest.raises(ValueError, match="only 8 batches"):
        batches_by_worker(9, [3, 1, 0, 4])
