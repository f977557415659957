"""Which block to give up. Ready blocks stand in four queues, each with its least recently used first:

    spent   passed by a scan of a file that cannot fit; evicted first
    once    used at most once; evicted next. A cache that only ever uses this queue is plain LRU.
    hot     used again; at most three quarters of the cache, and the overflow returns to `once`
    ahead   read ahead and not yet used; kept until it is used, released or forgotten about

So a scan displaces nothing that is hot. Recent evictions are remembered without their data: a block that
comes back soon goes straight to `hot`, which is how a new working set replaces an old one.

Sequential readers that take turns would each evict the block that the next is in the middle of. So blocks
left half read go last. A reader spares those left since its own last turn, and would rather read past the
cache than evict one.

A forked worker sets aside the blocks that it has inherited and that are not hot. They share its parent's
memory, so refilling them would cost more than keeping them.

The pool's lock guards all of it.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warmfs.cache.pool import Block

_HOT_SHARE = 0.75
_AHEAD_SHARE = 0.5
_MAX_REMEMBERED = 32_768
_MAX_SPARED = 64  # In one search of a queue. They go to its end, so the next search gets further.


class _Queue(OrderedDict["Block", None]):
    cost = 0

    def add(self, block: Block) -> None:
        self[block] = None
        self.cost += block.cost

    def discard(self, block: Block) -> bool:
        if block not in self:
            return False
        del self[block]
        self.cost -= block.cost
        return True

    def oldest_left_before(self, time: float) -> Block | None:
        for _ in range(min(len(self), _MAX_SPARED)):
            if (block := next(iter(self))).left_at < time:
                return block
            self.move_to_end(block)
        return None


class EvictionOrder:
    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self._spent, self._once, self._hot = _Queue(), _Queue(), _Queue()
        self._inherited = _Queue()
        self._ahead: OrderedDict[Block, int] = OrderedDict()  # Pending too; with the traffic at its claim.
        self.ahead_cost = 0
        self.traffic = 0  # Bytes ever claimed: a clock that runs at the speed of the work.
        self._remembered: OrderedDict[int, int] = OrderedDict()  # Hash of a block's identity: its cost.
        self._remembered_cost = 0

    @property
    def ahead_limit(self) -> float:
        """What read-ahead may hold, leaving the hot blocks and some room for reads on demand."""
        return min(self._max_bytes * _AHEAD_SHARE, (self._max_bytes - self._hot.cost) * 0.75)

    @property
    def lasting_cost(self) -> int:
        """Of the blocks that a stream of new ones does not displace."""
        return self._hot.cost + self._inherited.cost

    def inherit(self) -> None:
        """Call in a forked child. It seldom touches a block, which would copy the page that holds it."""
        for block in list(self._ahead):
            self.release_ahead(block)
        self._inherited, *others = sorted((self._inherited, self._spent, self._once), key=len, reverse=True)
        for queue in others:
            for block in queue:
                self._inherited.add(block)
        self._spent, self._once = _Queue(), _Queue()

    def oldest_inherited(self) -> Block | None:
        return next(iter(self._inherited), None)

    def reserve_ahead(self, block: Block) -> None:
        self._ahead[block] = self.traffic
        self.ahead_cost += block.cost

    def release_ahead(self, block: Block) -> None:
        """Make a block that was read ahead an ordinary one."""
        if self._leave_ahead(block) and block.data is not None:
            self._once.add(block)

    def release_forgotten(self) -> None:
        """Release what idle readers have left unused while the cache turned over twice."""
        while self._ahead:
            block, claimed_at = next(iter(self._ahead.items()))
            if self.traffic - claimed_at <= 2 * self._max_bytes:
                return
            self.release_ahead(block)

    def admit(self, block: Block) -> None:
        if block not in self._ahead:
            self._once.add(block)

    def refresh(self, block: Block) -> None:
        """Plain LRU: of the blocks that are not hot, this is now the last to go."""
        if self._once.discard(block) or self._spent.discard(block):
            self._once.add(block)

    def use(self, block: Block) -> None:
        if block in self._hot:
            self._hot.move_to_end(block)
            return
        self.remove(block)
        (self._hot if block.used else self._once).add(block)
        block.is_popular, block.used = block.used, True
        while self._hot.cost > self._max_bytes * _HOT_SHARE and (coolest := next(iter(self._hot), None)):
            if coolest.is_touched:
                coolest.is_touched = False
                self._hot.move_to_end(coolest)
                continue
            self._hot.discard(coolest)
            self._once.add(coolest)

    def use_in_scan(self, block: Block, *, finished: bool) -> None:
        if block not in self._hot:
            self.remove(block)
            (self._spent if finished else self._once).add(block)

    def remove(self, block: Block) -> None:
        for queue in (self._once, self._spent, self._hot, self._inherited):
            if queue.discard(block):
                return
        self._leave_ahead(block)

    def evictable_cost(self, *, hot_too: bool) -> int:
        return self._spent.cost + self._once.cost + (self._hot.cost if hot_too else 0)

    def next_victim(self, spare_since: float, *, hot_too: bool) -> Block | None:
        while (victim := self._least_wanted(spare_since, hot_too)) and victim.is_touched:
            victim.is_touched = False
            self.use(victim)
        return victim

    def _least_wanted(self, spare_since: float, hot_too: bool) -> Block | None:
        # A reader that stays away while the whole cache turns over counts as gone.
        lately = min(spare_since, self.traffic - self._max_bytes)
        victim = self._spent.oldest_left_before(lately) or self._once.oldest_left_before(lately)
        victim = victim or self._once.oldest_left_before(spare_since)
        victim = victim or self._spent.oldest_left_before(spare_since)
        return victim or (self._hot.oldest_left_before(spare_since) if hot_too else None)

    def is_spent(self, block: Block) -> bool:
        return block in self._spent

    def remember(self, identity: int, cost: int) -> None:
        self._remembered_cost += cost - self._remembered.pop(identity, 0)
        self._remembered[identity] = cost
        while self._remembered_cost > self._max_bytes or len(self._remembered) > _MAX_REMEMBERED:
            self._remembered_cost -= self._remembered.popitem(last=False)[1]

    def recall(self, identity: int) -> bool:
        """Whether the block was evicted or turned away lately."""
        cost = self._remembered.pop(identity, 0)
        self._remembered_cost -= cost
        return cost > 0

    def _leave_ahead(self, block: Block) -> bool:
        if self._ahead.pop(block, None) is None:
            return False
        self.ahead_cost -= block.cost
        return True
