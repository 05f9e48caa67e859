"""List scheduling with insertion, on the classic model of time: links never queue, and the host is optional.

It proposes placements and orders. The simulator then says what they cost on the real runtime.
"""

from typing import NamedTuple

import numpy as np

from placer.graph.columns import Bools, Floats, Ints, Ragged
from placer.simulator.jit import compiled, inlined
from placer.simulator.problem import Placement, Problem

UNPLACED = 255


class Direction(NamedTuple):
    """The graph and the links, with time running forwards or backwards."""

    starts: Ints  # op `i` waits for `waits_for[starts[i]:starts[i + 1]]`
    waits_for: Ints
    size_bytes: Floats  # negative where there is no tensor
    sections: Ints  # as in `Problem`
    latency_ms: Floats
    ms_per_byte: Floats


class Schedule(NamedTuple):
    placement: Placement
    order: Ints  # of ops, by start time


class ListScheduler:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        edges, ops = problem.edges, len(problem.graph)
        size_bytes = np.where(edges.has_tensor, edges.size_bytes, -1.0)

        def direction(op: Ints, waits_for: Ints, sections: Ints, links: tuple[Floats, Floats]) -> Direction:
            by_op = Ragged.grouped(op, np.arange(len(op)), ops)
            edge = by_op.values
            return Direction(by_op.starts, waits_for[edge], size_bytes[edge], sections, *links)

        links = problem.latency_ms, problem.ms_per_byte
        self.forwards = direction(edges.target, edges.source, problem.sections, links)
        links = links[0].T.copy(), links[1].T.copy()
        self.backwards = direction(edges.source, edges.target, -problem.sections, links)
        self.directions = self.forwards, self.backwards

    def upward_ranks(
        self, op_ms: Floats, latency_ms: float, ms_per_byte: float, placement: Placement | None = None
    ) -> Floats:
        """Each op's longest path to the end, if every tensor between units crosses a link like this.

        Given a placement, only the tensors between its devices do.
        """
        op_unit, ops = self.problem.op_unit, np.arange(len(op_ms))[::-1].copy()
        side = op_unit if placement is None else placement[op_unit].astype(np.int64)
        return _ranks(self.backwards, ops, side, op_ms, latency_ms, ms_per_byte)

    def downward_ranks(self, op_ms: Floats) -> Floats:
        """Each op's longest path from the start to its own finish, with free transfers."""
        return _ranks(self.forwards, np.arange(len(op_ms)), self.problem.op_unit, op_ms, 0.0, 0.0)

    def by_rank(self, ranks: Floats) -> Ints:
        """The order of falling rank. Ranks must not rise along any edge."""
        return np.lexsort((-ranks, self.problem.sections))

    def schedule(
        self,
        order: Ints,
        placement: Placement | None = None,
        *,
        backwards: bool = False,
        with_host: bool = False,
    ) -> Schedule:
        """Give each op in turn its earliest finish, choosing a device for each unit that is `UNPLACED`.

        `backwards` starts from the end of `order`, and packs the ops against the end of the step.
        `with_host` starts no accelerator's op before one thread could have issued it, going by `order`.
        """
        problem = self.problem
        chosen = np.full(problem.units, UNPLACED, np.uint8) if placement is None else placement.copy()
        sequence = order[::-1].copy() if backwards else order
        direction = self.backwards if backwards else self.forwards
        start_ms, finish_ms = earliest_finishes(
            direction,
            sequence,
            problem.op_unit,
            problem.time_ms,
            problem.issue_ms,
            ~problem.is_cpu & with_host,
            problem.resident_bytes + problem.gradient_bytes,
            problem.capacity_bytes.copy(),
            chosen,
        )
        left = chosen == UNPLACED
        chosen[left] = problem.allowed[left].argmax(axis=1)
        # Ops that take no time tie, and a stable sort leaves them in a valid order.
        keys = (finish_ms[sequence], start_ms[sequence], direction.sections[sequence])
        timed = sequence[np.lexsort(keys)]
        return Schedule(chosen, timed[::-1].copy() if backwards else timed)


@compiled
def _ranks(
    direction: Direction, sequence: Ints, side: Ints, op_ms: Floats, latency_ms: float, ms_per_byte: float
) -> Floats:
    ranks = np.zeros(len(op_ms))
    for op in sequence:
        for edge in range(direction.starts[op], direction.starts[op + 1]):
            other, size_bytes = direction.waits_for[edge], direction.size_bytes[edge]
            crosses = size_bytes >= 0 and side[other] != side[op]
            ranks[op] = max(ranks[op], ranks[other] + crosses * (latency_ms + size_bytes * ms_per_byte))
        ranks[op] += op_ms[op]
    return ranks


@compiled
def earliest_finishes(
    direction: Direction,
    sequence: Ints,
    op_unit: Ints,
    time_ms: Floats,
    issue_ms: Floats,
    is_issued: Bools,
    held_bytes: Floats,
    free_bytes: Floats,
    placement: Placement,
) -> tuple[Floats, Floats]:
    """Each op's start and finish. Fills in `placement`. `is_issued` says which devices need the host."""
    ops, devices = time_ms.shape
    start_ms, finish_ms, host_ms = np.zeros(ops), np.zeros(ops), 0.0
    # Each device's idle spans, in order. The last one never ends.
    idle_from, idle_to = np.empty((devices, ops + 1)), np.empty((devices, ops + 1))
    spans = np.ones(devices, np.int64)
    for device in range(devices):
        idle_from[device, 0], idle_to[device, 0] = 0.0, np.inf
    for unit, device in enumerate(placement):
        if device != UNPLACED:
            free_bytes[device] -= held_bytes[unit]

    for op in sequence:
        unit = op_unit[op]
        is_free = placement[unit] == UNPLACED
        first, stop = (0, devices) if is_free else (int(placement[unit]), int(placement[unit]) + 1)
        best, chosen, chosen_span = (np.inf, np.inf), first, 0
        for device in range(first, stop):
            if time_ms[op, device] == np.inf:
                continue
            ready = host_ms + issue_ms[op] if is_issued[device] else 0.0
            for edge in range(direction.starts[op], direction.starts[op + 1]):
                other, size_bytes = direction.waits_for[edge], direction.size_bytes[edge]
                link = placement[op_unit[other]], device
                transfer_ms = direction.latency_ms[link] + size_bytes * direction.ms_per_byte[link]
                ready = max(ready, finish_ms[other] + (transfer_ms if size_bytes >= 0 else 0.0))
            duration = time_ms[op, device]
            span = first_gap(idle_from, idle_to, device, spans[device] - 1, ready, duration)
            start = max(ready, idle_from[device, span])
            missing_bytes = max(0.0, held_bytes[unit] - free_bytes[device]) if is_free else 0.0
            if (missing_bytes, start + duration) < best:
                best, chosen, chosen_span = (missing_bytes, start + duration), device, span
                start_ms[op], finish_ms[op] = start, start + duration
        host_ms += issue_ms[op] * is_issued[chosen]
        if is_free:
            placement[unit] = chosen
            free_bytes[chosen] -= held_bytes[unit]
        spans[chosen] = occupy(
            idle_from[chosen], idle_to[chosen], spans[chosen], chosen_span, start_ms[op], finish_ms[op]
        )
    return start_ms, finish_ms


@inlined
def first_gap(
    idle_from: Floats, idle_to: Floats, device: int, last: int, ready: float, duration: float
) -> int:
    """The first of the device's idle spans that has room for an op."""
    span, high = 0, last
    while span < high:
        middle = (span + high) // 2
        span, high = (middle + 1, high) if idle_to[device, middle] < ready + duration else (span, middle)
    while max(ready, idle_from[device, span]) + duration > idle_to[device, span]:
        span += 1
    return span


@inlined
def occupy(idle_from: Floats, idle_to: Floats, spans: int, span: int, start: float, finish: float) -> int:
    """Cut `start` to `finish` out of an idle span, and return the new number of spans."""
    before, after = start > idle_from[span], finish < idle_to[span]
    if before and after:
        for index in range(spans, span, -1):
            idle_from[index], idle_to[index] = idle_from[index - 1], idle_to[index - 1]
        idle_to[span], idle_from[span + 1] = start, finish
        return spans + 1
    if before or after:
        idle_from[span], idle_to[span] = (idle_from[span], start) if before else (finish, idle_to[span])
        return spans
    for index in range(span, spans - 1):
        idle_from[index], idle_to[index] = idle_from[index + 1], idle_to[index + 1]
    return spans - 1
