"""A bound for `eager`, where the order is fixed and each copy is a barrier between its two devices.

A dynamic program follows the program's order. Its state is a device for each *open* unit, one that both an
earlier and a later step name. For each state it keeps a Pareto front of *clocks*: when each device's queue
could be empty.

Every placement's clocks are at least one point of its state's front, by induction over the steps. Each rule
only adds times and takes maxima, so it keeps that true, and so do the relaxations: leaving out an op, a copy
or the host's issuing, forgetting a unit's device, and replacing two points of a full front by their minimum.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from placer.graph.columns import Bools, Floats, Ints
from placer.simulator.flows import SENT, SUMMED
from placer.simulator.jit import compiled, inlined
from placer.simulator.problem import Problem

MOST_OPS, MOST_STATES, MOST_COMPARISONS = 10_000, 3_000_000, 100_000_000
"""Over all the steps of a pass. A pass that needs more gets no such bound."""

STATES_AT_ONCE = (60_000, 7000)
"""Limits to try in turn. To keep to one, the open unit that is needed last is closed early."""

FEW_DEVICES = 10
"""A state has a clock for each device, so with more devices than this all those limits shrink."""

SHORT_STEPS = 500
"""More steps than this overflow their fronts, unless the clocks can be raised in most of them."""

FRONT_POINTS = 32

MOST_ENDS = 8
"""A tensor with more readers or writers keeps only its first reader, or its last writer."""

REACH = 64
"""A unit that no step names for this many ops is closed, and may be elsewhere when it opens again."""

OPEN, RUN, COPY, CLOSE = range(4)


class Copy(NamedTuple):
    """It is made if its two units are apart, unless another unit's device makes it needless."""

    flow: int
    source: int
    target: int
    later_writers: list[int]  # of a gradient: a device sends its sum after its last addition
    earlier_readers: list[int]  # of an activation: a device gets one copy


def makespan_ms(problem: Problem, ops: Ints, *, cpu_blocks: bool) -> float:
    """The least time from when the first of these ops could start until they and their copies are done.

    With `cpu_blocks`, as in the forward pass, nothing is issued until a CPU's op or copy has ended.
    """
    if not 0 < len(ops) <= MOST_OPS:
        return 0.0
    behind, share = _copies(problem, ops), min(1.0, FEW_DEVICES / problem.devices)
    tries = (_steps(problem, ops, behind, share * it, share * MOST_STATES) for it in STATES_AT_ONCE)
    steps = next((it for it in tries if it is not None), None)
    if steps is None:
        return 0.0
    is_copy = steps[:, 0] == COPY
    flows = steps[is_copy, 1]
    rates = np.where(problem.is_pinned[flows, None, None], problem.pinned_ms_per_byte, problem.ms_per_byte)
    copy_ms = problem.latency_ms + problem.flows.size_bytes[flows, None, None] * rates
    steps[is_copy, 1] = np.arange(len(flows))
    width = np.cumsum((steps[:, 0] == OPEN) * 1 - (steps[:, 0] == CLOSE)).max()
    fronts = np.zeros((2, problem.devices**width, FRONT_POINTS, problem.devices))
    sizes = np.ones(fronts.shape[:2], np.int64)
    blocks = problem.is_cpu & cpu_blocks
    return _least_ms(steps, problem.time_ms, copy_ms, blocks, fronts, sizes, share * MOST_COMPARISONS)


def _copies(problem: Problem, ops: Ints) -> dict[int, list[Copy]]:
    """By op, the copies right behind it, in their order.

    Of a tensor that other ops use too, only the first readers or the last writers count, so that no copy
    changes its place.
    """
    flows, members = problem.flows, set(ops.tolist())
    is_kept = np.isin(flows.home_op, ops) & ~problem.is_prefetched
    chosen = is_kept[flows.end_flows]
    ends, behind = defaultdict(list), defaultdict(list)
    for flow, op in zip(flows.end_flows[chosen].tolist(), flows.end_ops[chosen].tolist(), strict=True):
        ends[flow].append(op)
    for flow, users in sorted(ends.items()):
        if len(users) > MOST_ENDS:
            users = users[:1] if flows.way[flow] == SENT else users[-1:]
        home, units = int(flows.home[flow]), problem.op_unit[users].tolist()
        for at, unit in enumerate(units):
            if unit != home and flows.way[flow] == SENT and members.issuperset(users[: at + 1]):
                behind[int(flows.home_op[flow])].append(Copy(flow, home, unit, [], units[:at]))
            elif unit != home and flows.way[flow] == SUMMED and members.issuperset(users[at:]):
                behind[users[at]].append(Copy(flow, unit, home, units[at + 1 :], []))
    return behind


def _steps(
    problem: Problem, ops: Ints, behind: dict[int, list[Copy]], most_at_once: float, most_states: float
) -> Ints | None:
    """Rows of a kind and its arguments, or None if they would be too much work.

    They name an open unit by its digit in the state's number. `RUN` has the op and its digit, and `COPY` the
    fields of `Copy`, with the lists as bit masks. `CLOSE` has whether every later op waits for one that has
    run, and the digit. If so, nothing more starts before the earliest of the open units' devices is free.
    Raising all clocks to that time loses nothing, and makes the fronts far smaller.
    """
    events: list[tuple[int, Copy | None, list[int]]] = []
    for op in ops.tolist():
        events.append((op, None, [int(problem.op_unit[op])]))
        events += [(op, it, [*it[1:3], *it.later_writers, *it.earlier_readers]) for it in behind.get(op, ())]
    named_at = defaultdict(list)  # by unit: the ops of the events to come, with the next one last
    for op, _, units in reversed(events):
        for unit in units:
            named_at[unit].append(op)

    rows: list[list[int]] = []
    opened: list[int] = []
    waiting: set[int] = set()  # the open units that have run an op, or wait for one
    states = last_free = 0

    def close(unit: int) -> None:
        rows.append([CLOSE, 0, opened.index(unit), 0, 0, 0])
        opened.remove(unit)
        waiting.discard(unit)

    for op, copy, units in events:
        new = [unit for unit in dict.fromkeys(units) if unit not in opened]
        while problem.devices ** (len(opened) + len(new)) > most_at_once:
            if not (idle := [unit for unit in opened if unit not in units]):
                return None
            close(max(idle, key=lambda unit: named_at[unit][-1]))
        opened += new
        rows += [[OPEN, 0, 0, 0, 0, 0]] * len(new)
        if (states := states + problem.devices ** len(opened)) > most_states:
            return None
        if copy:
            masks = (sum({1 << opened.index(unit) for unit in others}) for others in copy[3:])
            rows.append([COPY, copy.flow, opened.index(copy.source), opened.index(copy.target), *masks])
        else:
            last_free = last_free if units[0] in waiting else len(rows)
            rows.append([RUN, op, opened.index(units[0]), 0, 0, 0])
        if not (copy and copy.later_writers):
            waiting.add(copy.target if copy else units[0])
        for unit in units:
            named_at[unit].pop()
            if not named_at[unit] or named_at[unit][-1] > op + REACH:
                close(unit)
    if len(rows) > SHORT_STEPS and last_free > len(rows) / 2:
        return None
    steps = np.array(rows, np.int64)
    steps[last_free:, 1] += steps[last_free:, 0] == CLOSE
    return steps


@compiled
def _least_ms(
    steps: Ints, time_ms: Floats, copy_ms: Floats, blocks: Bools, fronts: Floats, sizes: Ints, budget: float
) -> float:
    devices = len(blocks)
    now, width, states, compared = 0, 0, 1, 0
    device = np.full(64, 0)  # by digit, in the current state
    for step in range(len(steps)):
        kind, subject, one, other = steps[step, 0], steps[step, 1], steps[step, 2], steps[step, 3]
        front, size = fronts[now], sizes[now]
        if kind == OPEN:
            for state in range(states, states * devices):
                size[state] = size[state - states]
                for point in range(size[state]):
                    for at in range(devices):
                        front[state, point, at] = front[state - states, point, at]
            width, states = width + 1, states * devices
            continue
        stride = 1
        for _ in range(one):
            stride *= devices
        for state in range(states):
            sizes[1 - now, state] = 0
        for state in range(states):
            source, target = device[one], device[other]
            if kind == CLOSE:
                merged = state // (stride * devices) * stride + state % stride
                for point in range(size[state]):
                    clocks = front[state, point]
                    floor_ms = np.inf if subject and width > 1 else 0.0
                    for digit in range(width):
                        if digit != one:
                            floor_ms = min(floor_ms, clocks[device[digit]])
                    _raise(clocks, floor_ms)
                    compared += 1 + sizes[1 - now, merged]
                    sizes[1 - now, merged] = _insert(fronts[1 - now, merged], sizes[1 - now, merged], clocks)
            else:
                if kind == RUN:
                    target, cost_ms, is_made = source, time_ms[subject, source], True
                else:
                    cost_ms, is_made = copy_ms[subject, source, target], source != target
                    for digit in range(width):
                        is_made &= not (steps[step, 4] >> digit & 1 and device[digit] == source)
                        is_made &= not (steps[step, 5] >> digit & 1 and device[digit] == target)
                for point in range(size[state] * is_made):
                    clocks = front[state, point]
                    clocks[source] = clocks[target] = max(clocks[source], clocks[target]) + cost_ms
                    if blocks[source] or blocks[target]:
                        _raise(clocks, clocks[source])
            for digit in range(width):  # counts up, and is back at zero after the last state
                device[digit] = (device[digit] + 1) % devices
                if device[digit]:
                    break
        if kind == CLOSE:
            now, width, states = 1 - now, width - 1, states // devices
        if compared > budget:
            return 0.0
    least_ms = np.inf
    for point in range(sizes[now, 0]):
        end_ms = 0.0
        for at in range(devices):
            end_ms = max(end_ms, fronts[now, 0, point, at])
        least_ms = min(least_ms, end_ms)
    return least_ms


@inlined
def _raise(clocks: Floats, floor_ms: float) -> None:
    for at in range(len(clocks)):
        clocks[at] = max(clocks[at], floor_ms)


@inlined
def _insert(front: Floats, size: int, clocks: Floats) -> int:
    """Adds a point to a front, and returns its size. In a full one it merges with the nearest point."""
    kept, nearest, nearest_ms = 0, 0, np.inf
    for point in range(size):
        earlier_ms = later_ms = 0.0
        for at in range(len(clocks)):
            earlier_ms = max(earlier_ms, front[point, at] - clocks[at])
            later_ms = max(later_ms, clocks[at] - front[point, at])
        if earlier_ms == 0 and kept == point:
            return size
        if later_ms > 0:
            for at in range(len(clocks)):
                front[kept, at] = front[point, at]
            if min(earlier_ms, later_ms) < nearest_ms:
                nearest, nearest_ms = kept, min(earlier_ms, later_ms)
            kept += 1
    for at in range(len(clocks)):
        if kept < len(front):
            front[kept, at] = clocks[at]
        else:
            front[nearest, at] = min(front[nearest, at], clocks[at])
    return min(kept + 1, len(front))
