"""Bounds that take a step as two passes, which run one after the other.

The *turn* is the critical path's last forward op. The ops that it waits for are the first pass, and the
ops that wait for it are the second. Inference has only the first.
"""

import heapq
from typing import NamedTuple

import numpy as np

from placer.graph.columns import Floats, Ints, Stage
from placer.simulator.bounds import barriers, host, loads, paths
from placer.simulator.flows import FETCHED
from placer.simulator.problem import Problem

SERIAL_SHARE = 0.85
"""A bound above this share of the ops' total time leaves `barriers` too little to gain."""

SHALLOW_SHARE = 0.01
"""Ops that could end this early in their pass, such as masks and weights' views, are kept from `barriers`."""

SHARED_WEIGHTS, LEAST_READERS, MOST_READERS = 3, 3, 256


class SharedWeight(NamedTuple):
    """A tensor that many units fetch, such as the weight of a cell that runs at every time step."""

    flow: int
    forward: Ints  # an op of each of those units that reads it, in the first pass
    backward: Ints  # each unit's longest op in the second pass, or -1


def in_turn_ms(
    problem: Problem, ops: Ints, tasks: paths.Tasks, path: Ints, releases: Floats, known_ms: float
) -> float:
    """The sum of the two passes' bounds, or 0 where that has nothing to add to `known_ms`."""
    stage, rules = problem.graph.ops.stage[ops], problem.execution.rules
    if stage[path[0]] != Stage.FORWARD or problem.devices == 1:
        return 0.0
    early, late = paths.around(tasks, path[stage[path] == Stage.FORWARD][-1])
    shared = _shared_weights(problem, ops, tasks, early, late)
    has_barriers = rules.copies_block and known_ms < SERIAL_SHARE * tasks.time_ms.min(axis=1).sum()
    if not (shared or has_barriers):
        return 0.0
    first_ms = max(_makespan_ms(tasks, early, releases), host.issued_ms(problem, ops[early]))
    second_ms = _makespan_ms(tasks, late, np.zeros_like(releases))
    slack_ms = _slack_ms(tasks, early, late)
    if has_barriers:
        depth_ms = slack_ms[0] + tasks.time_ms.min(axis=1)
        forward = ops[early[depth_ms[early] >= SHALLOW_SHARE * depth_ms[early].max()]]
        backward = ops[late[stage[late] == Stage.BACKWARD]]
        first_ms = max(first_ms, barriers.makespan_ms(problem, forward, cpu_blocks=True))
        second_ms = max(second_ms, barriers.makespan_ms(problem, backward, cpu_blocks=False))
    dealt = (_dealt_ms(problem, tasks, it, slack_ms, first_ms, second_ms) for it in shared)
    return max(dealt, default=first_ms + second_ms)


def _makespan_ms(tasks: paths.Tasks, inside: Ints, releases: Floats) -> float:
    if len(inside) == 0:
        return 0.0
    tasks = paths.subset(tasks, inside)
    return paths.makespan_ms(tasks, paths.critical_path(tasks), releases[inside])


def _shared_weights(
    problem: Problem, ops: Ints, tasks: paths.Tasks, early: Ints, late: Ints
) -> list[SharedWeight]:
    """Those whose readers have the most work."""
    least_ms = tasks.time_ms.min(axis=1)
    readers, flows = loads.ends_of(problem, ops)
    chosen = (problem.flows.way[flows] == FETCHED) & np.isin(readers, ops[early])
    readers, flows = readers[chosen] - ops[0], flows[chosen]
    _, firsts = np.unique(flows * problem.units + tasks.unit[readers], return_index=True)
    readers, flows = readers[firsts], flows[firsts]
    work_ms = np.bincount(flows, least_ms[readers]) * (np.bincount(flows) >= LEAST_READERS)
    longest, by_time = np.full(problem.units, -1), late[np.argsort(least_ms[late])]
    longest[tasks.unit[by_time]] = by_time
    largest = np.lexsort((-problem.flows.size_bytes[: len(work_ms)], -work_ms))[:SHARED_WEIGHTS]
    forwards = {int(flow): readers[flows == flow][:MOST_READERS] for flow in largest if work_ms[flow] > 0}
    return [SharedWeight(flow, it, longest[tasks.unit[it]]) for flow, it in forwards.items()]


def _slack_ms(tasks: paths.Tasks, early: Ints, late: Ints) -> Floats:
    """(2, tasks): each op's head and tail within its pass."""
    slack_ms = np.zeros((2, len(tasks.unit)))
    for inside in (early, late):
        if len(inside):
            slack_ms[:, inside] = paths.heads_and_tails(paths.subset(tasks, inside))
    return slack_ms


def _dealt_ms(
    problem: Problem,
    tasks: paths.Tasks,
    weight: SharedWeight,
    slack_ms: Floats,
    first_ms: float,
    second_ms: float,
) -> float:
    """The least sum of the passes' times that lets the weight's readers be dealt out to the devices.

    A device with `k` of these units needs, in each pass, their least head, their `k` least times, and
    their least tail. Away from the weight's home, the first head is at least the copy's time. So a device's
    `k`-th *place* asks a time of each pass, and every unit needs a place. For each home, and each time of the
    first pass, the second must reach as many of the places that the first allows as there are units.
    """
    count = len(weight.forward)
    head_ms, tail_ms = slack_ms[:, weight.forward].min(axis=1)
    running_ms = np.sort(tasks.time_ms[weight.forward], axis=0).cumsum(axis=0) + tail_ms
    seconds = np.full(running_ms.size, second_ms)
    if weight.backward.min() >= 0:
        later_ms = np.sort(tasks.time_ms[weight.backward], axis=0).cumsum(axis=0).ravel()
        seconds = np.maximum(seconds, later_ms + slack_ms[:, weight.backward].min(axis=1).sum())
    copy_ms = problem.latency_ms + problem.flows.size_bytes[weight.flow] * problem.pinned_ms_per_byte
    np.fill_diagonal(copy_ms, 0.0)
    least_ms = np.inf
    for arrival_ms in copy_ms[problem.allowed[problem.flows.home[weight.flow]]]:
        firsts = np.maximum(first_ms, running_ms + np.maximum(head_ms, arrival_ms)).ravel()
        taken: list[float] = []  # a heap of the best places so far, with their second times negated
        for place_ms, other_ms in sorted(zip(firsts.tolist(), seconds.tolist(), strict=True)):
            (heapq.heappush if len(taken) < count else heapq.heappushpop)(taken, -other_ms)
            if len(taken) == count:
                least_ms = min(least_ms, place_ms - taken[0])
    return least_ms
