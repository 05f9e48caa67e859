"""Multilevel annealing: moves of whole groups, which go from coarse to fine as the search proceeds."""

import numpy as np

from placer.search.anneal.chain import Chain
from placer.search.anneal.config import BUDGET, MOVES
from placer.search.anneal.moves import gather_groups, make_moves
from placer.search.grouping import UnitGraph, contract


def move_groups(graph: UnitGraph, chain: Chain, progress: float) -> None:
    """One round of moves. `progress`, from 0 to 1, sets the temperature and the likely size of groups."""
    search, rng, plan = chain.search, chain.search.rng, chain.candidate
    temperature = MOVES.first_temperature * (MOVES.last_temperature / MOVES.first_temperature) ** progress
    temperature *= len(search.problem.graph) <= BUDGET.large_ops  # a larger one would have no time to cool
    # A level is a number of groups: 1, 2, 4 and so on, and lastly single units.
    levels = np.append(2.0 ** np.arange(max(int(np.log2(search.problem.units)), 1) + 1), np.inf)
    distance = np.linspace(0, 1, len(levels)) - MOVES.first_level - (1 - MOVES.first_level) * progress
    odds = np.exp(-MOVES.level_pull * distance**2)
    scores = graph.affinity - MOVES.cut_penalty * (plan.placement[graph.one] != plan.placement[graph.other])
    groupings = [
        contract(graph, scores + rng.normal(size=len(scores)), level)
        for level in rng.choice(levels, MOVES.groupings, p=odds / odds.sum())
    ]
    groups = gather_groups(groupings, graph.work, plan.timeline.start_ms[graph.main_op])
    near, far = graph.both_ways
    total = int(min(MOVES.batches_per_round * MOVES.batch, search.budget.evals / MOVES.min_rounds + 1))
    for left in range(total, 0, -MOVES.batch):
        if search.done:
            return
        count, placement = min(left, MOVES.batch), chain.placement
        row = rng.integers(MOVES.groupings, size=count)
        group = rng.integers(groups.first[row], groups.first[row + 1])
        device = placement[groups.heaviest[group]].astype(np.int64)
        device = (device + rng.integers(1, max(search.problem.devices, 2), count)) % search.problem.devices
        if len(cut := np.flatnonzero(placement[near] != placement[far])):
            edge, is_near = rng.choice(cut, count), rng.random(count) < MOVES.neighbour_share
            group = np.where(is_near, groups.of_unit[row, near[edge]], group)
            device = np.where(is_near, placement[far[edge]], device)
        moves = make_moves(groups, placement, group, device, MOVES.swap_share, rng)
        chain.step(groups, moves, temperature)
