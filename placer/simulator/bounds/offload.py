"""A bound on the host thread's time under `eager`, given what the accelerators cannot hold.

The host issues or runs each op in turn, and routes the calls of split modules. Its time is least with small
ops on a CPU and large ones on accelerators, but a module with both is split, and memory holds only so much.
"""

from typing import NamedTuple

import numpy as np

from placer.graph.columns import Floats, Ints, Stage
from placer.simulator.bounds import host, loads, memory
from placer.simulator.problem import Problem

GOLDEN_STEPS = 14


class Tree(NamedTuple):
    """The units, then the modules of a phase, then a root."""

    parent: Ints
    routing_ms: Floats  # what each costs the host if it is split
    levels: list[Ints]  # the nodes at each depth below the root, deepest first


def host_ms(problem: Problem, ops: Ints) -> float:
    """A Lagrangian bound, with a price for each byte on an accelerator.

    In a plan that fits, the accelerators' bytes less their capacity are not positive, so adding them at any
    price can only lower the host's time. A weight whose reader is on an accelerator is either held there or
    fetched, so the reader pays the cheaper of the two. A fetch that blocks is part of the host's time. If
    some may be prefetched, the step is at least any weighted mean of the host's time and the links'.
    """
    is_cpu = problem.is_cpu
    if is_cpu.all() or not is_cpu.any():
        return 0.0
    time_ms = host.host_ms(problem, ops)
    is_backward = problem.graph.ops.stage[ops] == Stage.BACKWARD  # which the accelerators' threads issue
    time_ms[np.ix_(is_backward, ~is_cpu)] = 0.0
    unit_ms = np.where(problem.allowed, loads.by_unit(problem, ops, time_ms), np.inf)
    cpu_ms, issue_ms = unit_ms[:, is_cpu].min(axis=1), unit_ms[:, ~is_cpu].min(axis=1)
    tree = _tree(problem, ops)
    held_bytes, reader, fetched_bytes = memory.holdings_of(problem, ops)
    capacity_bytes = problem.capacity_bytes[~is_cpu].sum()
    if held_bytes.sum() <= capacity_bytes:
        return _least_ms(tree, cpu_ms, issue_ms)
    links = problem.pinned_ms_per_byte[np.ix_(is_cpu, ~is_cpu)].min(axis=0)
    blocks = memory.fetches_block(problem)
    ms_per_byte = links.min() if blocks else 1 / (1 / links).sum()
    moved_bytes = np.where(fetched_bytes > 0, fetched_bytes, np.inf)

    def bound_ms(root: float) -> float:
        share = root**3  # a byte's price, as a share of its time on the links, which is often a tiny one
        on_host, on_links = (1.0, 1.0) if blocks else (1 - share, share)
        paid_bytes = np.bincount(
            reader, np.minimum(share * held_bytes, on_links * moved_bytes), problem.units
        )
        sides = on_host * cpu_ms, on_host * issue_ms + paid_bytes * ms_per_byte
        scaled = tree._replace(routing_ms=on_host * tree.routing_ms)
        return float(_least_ms(scaled, *sides) - share * capacity_bytes * ms_per_byte)

    return bound_ms(memory.peak(bound_ms, GOLDEN_STEPS))


def _tree(problem: Problem, ops: Ints) -> Tree:
    """A unit of several modules is left in one of them, which can only make fewer of them split."""
    routing, units = problem.routing, problem.units
    calls = slice(routing.starts[ops[0]], routing.starts[ops[-1] + 1])
    root = units + routing.modules
    routing_ms = np.bincount(units + routing.caller[calls], routing.call_ms[calls], root + 1).astype(
        np.float64
    )
    in_phase = routing_ms[units:] > 0
    while not in_phase[callers := routing.tests[in_phase[routing.tests[:, 3]], 0]].all():
        in_phase[callers] = True  # a list of blocks makes no calls of its own
    module, first, unit, inner = routing.tests[in_phase[routing.tests[:, 0]]].T
    parent = np.full(root + 1, root)
    for members in (first, unit, (units + inner)):
        np.minimum.at(parent, members, units + module)
    depth, above = np.zeros(root + 1, np.int64), np.arange(root + 1)
    while (above < root).any():
        depth, above = depth + (above < root), parent[above]
    return Tree(parent, routing_ms, [np.flatnonzero(depth == it) for it in range(depth.max(), 0, -1)])


def _least_ms(tree: Tree, cpu_ms: Floats, accelerator_ms: Floats) -> float:
    """Each module is all on CPUs, all on accelerators, or split with the best of each of its parts."""
    totals = np.zeros((3, len(tree.parent)))
    totals[:, : len(cpu_ms)] = cpu_ms, accelerator_ms, np.full(len(cpu_ms), np.inf)
    totals[2] += tree.routing_ms
    for nodes in tree.levels:
        totals[2, nodes] = totals[:, nodes].min(axis=0)
        for total in totals:
            total += np.bincount(tree.parent[nodes], total[nodes], len(total))
    return float(totals[2, -1])
