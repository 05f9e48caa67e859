"""Partitions against a timetable, in turns with timetables from the partitions.

A list scheduler gives each op its earliest finish, which scatters chains of ops over the devices. With a
timetable, the tensors that have no time to cross are known beforehand, and their chains are kept whole.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from placer.graph.columns import Ints
from placer.search.baselines.even import sharing_devices
from placer.search.baselines.single import nearest_allowed
from placer.search.driver import Candidate, Search
from placer.search.grouping import UnitGraph
from placer.search.list_scheduling import ListScheduler
from placer.search.partition.config import PARTITION
from placer.search.partition.costs import Costs
from placer.search.partition.multilevel import UNASSIGNED, partition
from placer.search.partition.timetable import relaxed_timetable, timetable_of


def best_partition(search: Search, scheduler: ListScheduler, graph: UnitGraph) -> list[Candidate]:
    """The best plan that is found, or none where the order is fixed or there is no work to share."""
    problem, devices = search.problem, sharing_devices(search.problem)
    if search.done or not problem.order_is_free or len(problem.graph.phases) > 1 or len(devices) < 2:
        return []
    costs = Costs(problem, graph, devices)
    if costs.typical_ms == 0:
        return []
    until = search.fraction + (1 - search.fraction) * PARTITION.share
    tails_ms, heads_ms = scheduler.upward_ranks(costs.op_ms, 0.0, 0.0), scheduler.downward_ranks(costs.op_ms)
    refinements = partial(_refinements, search, scheduler, costs, devices)

    def start(tail_share: float) -> tuple[Candidate, Iterator[Candidate]]:
        plans = refinements(scheduler.by_rank(tail_share * tails_ms - (1 - tail_share) * heads_ms))
        return next(plans), plans

    best, plans = start(PARTITION.tail_shares[0])
    for tail_share in PARTITION.tail_shares[1:]:
        if not search.done and search.fraction < until:
            best, plans = min((best, plans), start(tail_share), key=lambda it: it[0].cost_ms)
    idle = 0
    while idle < PARTITION.patience and not search.done and search.fraction < until:
        found = next(plans)
        idle = 0 if found.cost_ms < best.cost_ms * (1 - PARTITION.min_progress) else idle + 1
        best = min(best, found, key=lambda it: it.cost_ms)
    return [best]


def _refinements(
    search: Search, scheduler: ListScheduler, costs: Costs, devices: Ints, priorities: Ints
) -> Iterator[Candidate]:
    """Endless. Each plan refines the last, whose timetable is first squeezed into the relaxed one's time."""
    problem, table = search.problem, relaxed_timetable(scheduler, devices, priorities)
    chosen, target_ms = np.full(problem.units, UNASSIGNED), table.step_ms
    while True:
        middle_ms = table.middle_ms * (target_ms / table.step_ms)
        chosen = partition(costs.finest_level(middle_ms), chosen, problem.capacity_bytes[devices], search.rng)
        placement, order = nearest_allowed(problem, devices[chosen]), table.order
        for _ in range(PARTITION.packings):
            order = scheduler.schedule(order, placement, with_host=True).order
            order = scheduler.schedule(order, placement, backwards=True).order
        plan = scheduler.schedule(order, placement, with_host=True)
        yield search.evaluate(placement, search.prepare(plan.order))
        table = timetable_of(scheduler, plan)
