"""An order of ops. A search keeps dozens, and lowering makes one fifty times as large, so few stay so."""

import threading
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from placer.graph.columns import Ints
from placer.simulator.problem import Problem
from placer.simulator.program import LoweredOrder, lower

KEPT_BYTES = 24 * 2**20
"""Of each form. A small graph's orders all fit."""


@dataclass(frozen=True, eq=False)
class Order:
    """The order in which ops are issued. It is lowered for the simulator when needed."""

    problem: Problem
    ops: Ints

    @property
    def program(self) -> LoweredOrder:
        return _PROGRAMS.of(self)

    @property
    def timing(self) -> LoweredOrder:
        """`program` without the accounting of memory, which takes half as long to make and to run."""
        return _TIMINGS.of(self)


class _Cache:
    """The lowered orders that were last used: `KEPT_BYTES` of them, or else `least`. Threads share it."""

    def __init__(self, *, with_memory: bool, least: int) -> None:
        self._with_memory, self._least = with_memory, least
        self._lowered: WeakKeyDictionary[Order, LoweredOrder] = WeakKeyDictionary()  # the latest last
        self._lock = threading.Lock()

    def of(self, order: Order) -> LoweredOrder:
        with self._lock:
            if order in self._lowered:
                program = self._lowered[order] = self._lowered.pop(order)
                return program
            self._make_room()
        program = lower(order.problem, order.ops, with_memory=self._with_memory)
        with self._lock:
            self._lowered[order] = program
        return program

    def _make_room(self) -> None:
        kept_bytes = 0
        for age, (order, program) in enumerate(reversed(list(self._lowered.items())), 1):
            kept_bytes += program.steps.nbytes + program.gates.nbytes + program.changes.nbytes
            if age >= self._least and kept_bytes > KEPT_BYTES:
                del self._lowered[order]


_PROGRAMS = _Cache(with_memory=True, least=1)
_TIMINGS = _Cache(with_memory=False, least=2)  # a chain's own order, and the one that it tries
