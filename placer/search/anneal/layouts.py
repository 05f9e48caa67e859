"""Starts for a model that calls its modules many times: short annealing runs that move like parts together.

An unrolled cell has thousands of calls but one best device, or a few in turn. So a layout has a few dozen
choices however long the graph is, and single moves of connected groups would rarely arrive at it.
"""

import numpy as np

from placer.graph.columns import Ints
from placer.search.anneal.chain import Chain
from placer.search.anneal.config import LAYOUTS, MOVES
from placer.search.anneal.like_parts import Calls, calls_by_depth
from placer.search.anneal.moves import gather_groups, make_moves
from placer.search.baselines.even import sharing_devices
from placer.search.baselines.single import nearest_allowed
from placer.search.driver import Candidate, Search
from placer.search.grouping import UnitGraph
from placer.search.list_scheduling import ListScheduler


def best_layout(search: Search, scheduler: ListScheduler, graph: UnitGraph) -> list[Candidate]:
    """The best run's plan, or none for a pipeline, for offloaded weights, or if little work repeats."""
    problem, devices = search.problem, sharing_devices(search.problem)
    has_stages = problem.execution.is_pipelined or problem.stage_edges is not None
    if has_stages or len(problem.units_without_ops) or len(devices) < 2:
        return []
    if search.done or search.fastest_ms <= LAYOUTS.least_gap * search.lower_bound_ms:
        return []
    depths = calls_by_depth(problem)
    repeated = (
        graph.work[np.isin(it.module, it.module[it.number >= LAYOUTS.min_calls - 1])] for it in depths
    )
    has_evals = (search.budget.evals - search.evals) * LAYOUTS.share >= LAYOUTS.min_evals
    if not has_evals or not any(work.sum() >= LAYOUTS.min_repeated_work for work in repeated):
        return []
    until = search.fraction + (1 - search.fraction) * LAYOUTS.share
    plans: list[Candidate] = []
    idle = 0
    while idle < LAYOUTS.patience and not search.done and search.fraction < until:
        found = _anneal(_start(search, scheduler, graph, depths[0], devices), graph, depths, devices, until)
        idle = idle + 1 if plans and found.cost_ms >= plans[0].cost_ms * (1 - LAYOUTS.min_progress) else 0
        plans = [min([*plans, found], key=lambda plan: plan.cost_ms)]
    return plans


def _start(search: Search, scheduler: ListScheduler, graph: UnitGraph, calls: Calls, devices: Ints) -> Chain:
    """The devices, in a random order, take equal runs of the outermost modules."""
    work = np.bincount(calls.module, graph.work)
    turn = ((np.cumsum(work) - work / 2) * len(devices)).astype(np.int64).clip(max=len(devices) - 1)
    placement = nearest_allowed(search.problem, search.rng.permutation(devices)[turn[calls.module]])
    return Chain(search, scheduler, search.evaluate(placement, search.program_order))


def _anneal(chain: Chain, graph: UnitGraph, depths: list[Calls], devices: Ints, until: float) -> Candidate:
    """The best plan of one run, which cools sooner if the fraction `until` of the budget would end it."""
    search, rng, best = chain.search, chain.search.rng, chain.candidate
    began, first_temperature = search.fraction, np.exp(rng.uniform(*np.log(LAYOUTS.first_temperatures)))
    for done in range(LAYOUTS.rounds):
        if search.done or search.fraction >= until:
            break
        progress = max(done / LAYOUTS.rounds, (search.fraction - began) / (until - began))
        temperature = first_temperature * (MOVES.last_temperature / first_temperature) ** progress
        if search.problem.order_is_free:
            chain.reorder()
        strides = rng.choice(LAYOUTS.strides, MOVES.groupings)
        groupings = [depths[rng.integers(len(depths))].every(stride) for stride in strides]
        groups = gather_groups(groupings, graph.work, chain.candidate.timeline.start_ms[graph.main_op])
        odds = np.sqrt(groups.work)
        for _ in range(LAYOUTS.batches_per_round):
            group = rng.choice(len(odds), LAYOUTS.batch, p=odds / odds.sum())
            device = rng.choice(devices, LAYOUTS.batch)
            chain.step(
                groups, make_moves(groups, chain.placement, group, device, MOVES.swap_share, rng), temperature
            )
        best = min(best, chain.candidate, key=lambda plan: plan.cost_ms)
    return best
