"""Bounds on the makespan from dependencies.

A *span* is the ops that must run between two ops of the critical path, so the bounds of consecutive spans
add up. An op's *head* and *tail* are the least times before and after it.
"""

import heapq
from typing import NamedTuple

import numpy as np

from placer.graph.columns import Floats, Ints, Stage
from placer.simulator.bounds.loads import crossing_ms, prices
from placer.simulator.jit import compiled, inlined
from placer.simulator.problem import Problem

BRANCHED_OPS = 64
"""A span of up to this many ops gets a branch-and-bound search."""

MOST_NODES, NODE_OPS = 2000, 500_000
"""In a phase of `n` ops, each such search visits `NODE_OPS / n` nodes, and at most `MOST_NODES`."""

HALVING_OPS = 400_000
"""A phase of `n` ops is split into spans of no fewer than `n² / HALVING_OPS`, which bounds the work."""


class Tasks(NamedTuple):
    """Some ops, in the program's order, and the tensors between them, sorted by target."""

    time_ms: Floats  # (ops, devices)
    unit: Ints
    source: Ints
    target: Ints
    crossing_ms: Floats  # infinite within a unit


def tasks_of(problem: Problem, ops: Ints) -> Tasks:
    edges, unit = problem.edges, problem.op_unit[ops]
    inside = edges.has_tensor & (edges.target >= ops[0]) & (edges.target <= ops[-1])
    source, target = edges.source[inside] - ops[0], edges.target[inside] - ops[0]
    cost_ms = crossing_ms(problem, edges.size_bytes[inside], edges.is_prefetched[inside])
    # A device runs its forward ops before its backward ops, so a unit does, with or without a tensor between.
    stage, last = problem.graph.ops.stage[ops], np.full(problem.units, -1)
    np.maximum.at(last, unit[stage == Stage.FORWARD], np.flatnonzero(stage == Stage.FORWARD))
    backward = np.flatnonzero((stage == Stage.BACKWARD) & (last[unit] >= 0))
    source, target = np.append(source, last[unit[backward]]), np.append(target, backward)
    cost_ms = np.where(unit[source] == unit[target], np.inf, np.pad(cost_ms, (0, len(backward))))
    by_target = np.argsort(target, kind="stable")
    return Tasks(problem.time_ms[ops], unit, source[by_target], target[by_target], cost_ms[by_target])


def critical_path(tasks: Tasks) -> Ints:
    """The longest path, with each op on its fastest device and free transfers."""
    return _longest_path(tasks.source, tasks.target, tasks.time_ms.min(axis=1))[0]


def heads_and_tails(tasks: Tasks) -> Floats:
    """(2, ops): the longest such paths before each op and after it."""
    least_ms, back = tasks.time_ms.min(axis=1), np.argsort(-tasks.source, kind="stable")
    ways = (tasks.source, tasks.target), (tasks.target[back], tasks.source[back])
    return np.array([_longest_path(*edges, least_ms)[1] - least_ms for edges in ways])


def around(tasks: Tasks, op: int) -> tuple[Ints, Ints]:
    """The op with those that it waits for, and those that wait for it."""
    marks, back = np.zeros((2, len(tasks.unit)), np.int64), np.argsort(-tasks.source, kind="stable")
    marks[:, op] = 1
    early = np.flatnonzero(_spread_most(tasks.target[back], tasks.source[back], marks[0]))
    return early, np.flatnonzero(_spread_most(tasks.source, tasks.target, marks[1]))[1:]


def makespan_ms(tasks: Tasks, path: Ints, releases: Floats) -> float:
    """The bound of the whole phase, or the sum of the bounds of spans along the path."""
    count = len(tasks.unit)
    nodes = min(MOST_NODES, NODE_OPS // count)
    whole_ms = _branched_ms(tasks, releases, nodes)
    # The last of the path's ops that each op waits for, and the first that waits for it.
    after, before = np.full(count, -1), np.full(count, -len(path))
    after[path], before[path] = np.arange(len(path)), -np.arange(len(path))
    back = np.argsort(-tasks.source, kind="stable")
    after = _spread_most(tasks.source, tasks.target, after)
    before = -_spread_most(tasks.target[back], tasks.source[back], before)

    def span_ms(tasks: Tasks, after: Ints, before: Ints, first: int, last: int) -> float:
        """From the middle of the path's op `first` to the middle of `last`. -1 is the start."""
        own = tasks._replace(time_ms=tasks.time_ms.copy())
        own.time_ms[(before == first) | (after == last)] /= 2
        least_ms = own.time_ms.min(axis=1)
        if not least_ms[after < before].any():
            return float(least_ms.sum())
        split, is_clean = _split(least_ms, after - first, before - first, last - first)
        bounds = []
        if split and len(after) > (0 if is_clean else BRANCHED_OPS // 2) + count**2 // HALVING_OPS:
            middle = first + split
            early, late = np.flatnonzero(before <= middle), np.flatnonzero(after >= middle)
            bounds.append(
                span_ms(subset(tasks, early), after[early], before[early], first, middle)
                + span_ms(subset(tasks, late), after[late], before[late], middle, last)
            )
        if not (bounds and is_clean) and (first, last) != (-1, len(path)):
            bounds.append(_branched_ms(own, np.zeros_like(own.time_ms), nodes))
        return max(bounds, default=0.0)

    return max(whole_ms, span_ms(tasks, after, before, -1, len(path)))


def _split(least_ms: Floats, after: Ints, before: Ints, length: int) -> tuple[int, bool]:
    """The path's op that the least other work can overlap (0 if it has none), and whether none can."""
    work_ms = np.where(after < before, least_ms, 0.0)
    rises = np.bincount(after + 1, work_ms, length + 2) - np.bincount(before, work_ms, length + 2)
    across_ms = np.cumsum(rises)[: length + 1]
    from_end = np.minimum(np.arange(length + 1), np.arange(length, -1, -1))
    clean = np.where(across_ms <= 1e-9 * work_ms.sum(), from_end, 0)
    if clean.any():
        return int(clean.argmax()), True
    middle = np.flatnonzero(from_end >= max(1, length // 4))
    return (int(middle[across_ms[middle].argmin()]) if len(middle) else 0), False


def subset(tasks: Tasks, ops: Ints) -> Tasks:
    index = np.full(len(tasks.unit), -1)
    index[ops] = np.arange(len(ops))
    source, target = index[tasks.source], index[tasks.target]
    kept = (source >= 0) & (target >= 0)
    return Tasks(tasks.time_ms[ops], tasks.unit[ops], source[kept], target[kept], tasks.crossing_ms[kept])


def _branched_ms(tasks: Tasks, releases: Floats, nodes: int) -> float:
    """The least bound of any partial placement that is still open after a best-first search."""
    back = np.argsort(-tasks.source, kind="stable")
    rank, twin = np.full(len(tasks.unit), -1), np.full(tasks.time_ms.shape[1], -1)
    if len(tasks.unit) <= BRANCHED_OPS:
        _, unit = np.unique(tasks.unit, return_inverse=True)
        weight_ms = np.bincount(unit, tasks.time_ms.min(axis=1))
        weight_ms[unit[[0, -1]]] = np.inf  # where the span forks and joins
        rank = np.argsort(np.argsort(-weight_ms, kind="stable"))[unit]
        latest: dict[bytes, int] = {}
        for device, column in enumerate(np.concatenate([tasks.time_ms, releases]).T):
            twin[device], latest[column.tobytes()] = latest.get(column.tobytes(), -1), device
    return _best_first(tasks, back, releases, prices(tasks.time_ms), rank, rank.max() + 1, twin, nodes)


@compiled
def _best_first(
    tasks: Tasks, back: Ints, releases: Floats, price: Floats, rank: Ints, ranks: int, twin: Ints, nodes: int
) -> float:
    """Ops of rank `r` get a device at depth `r`. To break symmetry, a device waits for its equal `twin`."""
    count, devices = tasks.time_ms.shape
    time_ms, used = tasks.time_ms.copy(), np.full(devices, 0)
    most = nodes + devices + 1
    parent, choice, depths, chosen = np.full(most, 0), np.full(most, 0), np.full(most, 0), np.full(most, 0)
    made = 1
    heap = [(_relaxed_ms(tasks, back, time_ms, releases, price), 0.0)]
    while True:
        bound_ms, newest = heapq.heappop(heap)
        node = int(-newest)
        depth = depths[node]
        if depth == ranks or made > nodes:
            return bound_ms
        used[:] = 0
        above = node
        while above:
            chosen[depths[above] - 1], used[choice[above]] = choice[above], 1
            above = parent[above]
        for device in range(devices):
            if twin[device] < 0 or used[twin[device]]:
                chosen[depth] = device
                for op in range(count):
                    for other in range(devices):
                        is_open = rank[op] > depth or chosen[rank[op]] == other
                        time_ms[op, other] = tasks.time_ms[op, other] if is_open else np.inf
                parent[made], choice[made], depths[made] = node, device, depth + 1
                child_ms = max(bound_ms, _relaxed_ms(tasks, back, time_ms, releases, price))
                heapq.heappush(heap, (child_ms, -float(made)))
                made += 1


@compiled
def _relaxed_ms(tasks: Tasks, back: Ints, time_ms: Floats, releases: Floats, price: Floats) -> float:
    """The best of the longest path and Jackson's bound, on the priced work and on each device's own."""
    count, devices = time_ms.shape
    heads, tails = releases.copy(), np.zeros((count, devices))
    for edge in range(len(back)):
        _delay(heads, time_ms, tasks.source[edge], tasks.target[edge], tasks.crossing_ms[edge])
    for edge in back:
        _delay(tails, time_ms, tasks.target[edge], tasks.source[edge], tasks.crossing_ms[edge])
    head, work, tail = np.full(count, np.inf), np.full(count, np.inf), np.full(count, np.inf)
    only = np.full(count, -1)
    bound_ms = 0.0
    for op in range(count):
        through_ms, choices = np.inf, 0
        for device in range(devices):
            if time_ms[op, device] < np.inf:
                through_ms = min(through_ms, heads[op, device] + time_ms[op, device] + tails[op, device])
                head[op], tail[op] = min(head[op], heads[op, device]), min(tail[op], tails[op, device])
                work[op] = min(work[op], time_ms[op, device] * price[device])
                only[op], choices = -1 if choices else device, choices + 1
        bound_ms = max(bound_ms, through_ms)
    if bound_ms == np.inf:
        return bound_ms
    arrivals = _ascending(head)
    bound_ms = max(bound_ms, _preemptive_ms(arrivals, head, work, tail))
    for device in range(devices):
        own = 0
        for op in range(count):
            work[op] = time_ms[op, device] if only[op] == device else 0.0
            own += only[op] == device
        if own > 1:
            bound_ms = max(bound_ms, _preemptive_ms(arrivals, head, work, tail))
    return bound_ms


@inlined
def _delay(starts: Floats, time_ms: Floats, before: int, after: int, cost_ms: float) -> None:
    """Makes `after` wait for `before` on each device, as if `before` could run once for each reader."""
    from_afar = np.inf
    for device in range(time_ms.shape[1]):
        from_afar = min(from_afar, starts[before, device] + time_ms[before, device] + cost_ms)
    for device in range(time_ms.shape[1]):
        ready = min(from_afar, starts[before, device] + time_ms[before, device])
        starts[after, device] = max(starts[after, device], ready)


@compiled
def _ascending(values: Floats) -> Ints:
    """`argsort`, which takes numba far longer to compile than the heap that is here anyway."""
    heap = [(values[index], float(index)) for index in range(len(values))]
    heapq.heapify(heap)
    order = np.full(len(values), 0)
    for at in range(len(values)):
        order[at] = int(heapq.heappop(heap)[1])
    return order


@compiled
def _preemptive_ms(arrivals: Ints, head: Floats, work: Floats, tail: Floats) -> float:
    """Jackson's rule on one machine: the largest head + work + tail over all sets of ops."""
    waiting = [(0.0, np.inf)]  # by the longest tail; this entry stands for idling, and sorts last
    now = makespan = 0.0
    for at in range(len(arrivals) + 1):
        if at < len(arrivals) and work[arrivals[at]] == 0:
            continue
        until = head[arrivals[at]] if at < len(arrivals) else np.inf
        while len(waiting) > 1 and now + waiting[0][1] <= until:
            minus_tail, left = heapq.heappop(waiting)
            now += left
            makespan = max(makespan, now - minus_tail)
        if at < len(arrivals):
            waiting[0], now = (waiting[0][0], waiting[0][1] - (until - now)), until
            heapq.heappush(waiting, (-tail[arrivals[at]], work[arrivals[at]]))
    return makespan


@compiled
def _longest_path(source: Ints, target: Ints, time_ms: Floats) -> tuple[Ints, Floats]:
    """Its ops, and when each op could finish."""
    finish, previous = time_ms.copy(), np.full(len(time_ms), -1)
    for edge in range(len(source)):
        if finish[source[edge]] + time_ms[target[edge]] >= finish[target[edge]]:
            finish[target[edge]] = finish[source[edge]] + time_ms[target[edge]]
            previous[target[edge]] = source[edge]
    path, at, op = np.full(len(time_ms), 0), len(time_ms), finish.argmax()
    while op >= 0:
        at -= 1
        path[at], op = op, previous[op]
    return path[at:], finish


@compiled
def _spread_most(source: Ints, target: Ints, marks: Ints) -> Ints:
    """Raises each op's mark, in place, to the largest that reaches it. Edges come in a valid order."""
    for edge in range(len(source)):
        marks[target[edge]] = max(marks[target[edge]], marks[source[edge]])
    return marks
