"""The methods that use the networks: `policy` alone, and `hierarchical` with starts and annealing.

After "A Hierarchical Model for Device Placement" (Mirhoseini et al. 2018), which takes hours. Departures: the
networks are pre-trained graph networks; groups are connected; a list schedule takes the place of their LSTM's
state; exploration is shared across the graph; and annealing finishes the best rollouts.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from placer.interrupts import interrupts_deferred
from placer.rl.config import CONFIG, LearnerConfig
from placer.rl.instance import instance_of
from placer.search.anneal.config import BUDGET
from placer.search.anneal.method import Rollouts, refine
from placer.search.driver import Candidate, Search
from placer.search.grouping import UnitGraph, unit_graph
from placer.search.list_scheduling import ListScheduler

if TYPE_CHECKING:
    from placer.rl.adaptation import Adaptation
    from placer.rl.environment import Best
    from placer.rl.policy import Policy


def policy_alone(search: Search, policy: "Policy | None" = None, config: LearnerConfig = CONFIG) -> None:
    """`policy`: rollouts for the whole budget. With one evaluation, that is the greedy rollout."""
    adaptation = _adaptation(
        search, ListScheduler(search.problem), unit_graph(search.problem), policy, config
    )
    runs: list[Best] = []
    for run in adaptation.runs(search, lambda: not search.done):
        runs = [min([*runs, run], key=lambda it: it.plan.cost_ms)]
        _record_groups(search, runs)


def hierarchical(
    search: Search,
    baselines: list[Candidate],
    policy: "Policy | None" = None,
    config: LearnerConfig = CONFIG,
    *,
    may_skip: bool = False,
) -> None:
    """With `may_skip`, the networks are left out if the starts have all but settled the plan, if they
    would take too much memory, or if a large graph has a good partition or layout.
    """
    runs: list[Best] = []

    def learner(scheduler: ListScheduler, graph: UnitGraph, rough_ms: float) -> Rollouts | None:
        convergence = search.budget.convergence
        is_settled = search.fastest_ms <= config.settled * search.lower_bound_ms
        is_settled |= convergence is not None and convergence.is_near
        assert search.best is not None
        is_settled |= len(search.problem.graph) > BUDGET.large_ops and search.best.cost_ms < rough_ms
        if may_skip and (is_settled or search.problem.allowed.size > config.most_pairs):
            return None
        adaptation = _adaptation(search, scheduler, graph, policy, config)

        def rollouts(own: Search) -> tuple[list[Candidate], UnitGraph]:
            best, starts = _best_runs(own, adaptation, config.out_of_reach * rough_ms, config)
            runs.extend(best)
            return starts, _guided(graph, best[0], config.guidance) if best else graph

        return rollouts

    refine(search, baselines, learner)
    _record_groups(search, runs)


def _adaptation(
    search: Search, scheduler: ListScheduler, graph: UnitGraph, policy: "Policy | None", config: LearnerConfig
) -> "Adaptation":
    with search.budget.clock.paused(), interrupts_deferred():  # torch would not survive half an import
        from placer.rl.adaptation import Adaptation
    return Adaptation(search, instance_of(scheduler, graph), policy, config)


def _best_runs(
    search: Search, adaptation: "Adaptation", reach_ms: float, config: LearnerConfig
) -> tuple[list["Best"], list[Candidate]]:
    """Spend the rollouts' share of the budget. Returns the best few runs, and the plans worth annealing."""
    budget, share = search.budget, config.time_share
    began_seconds = budget.clock.seconds
    until_evals = search.evals + config.first_evals_share * min(budget.evals, config.first_evals)
    until_evals += config.later_evals_share * budget.evals

    def goes_on() -> bool:
        until_seconds = share * budget.limit_seconds + (1 - share) * began_seconds
        return not search.done and search.evals < until_evals and budget.clock.seconds < until_seconds

    best: list[Best] = []
    for run in adaptation.runs(search, goes_on):
        best = sorted([*best, run], key=lambda it: it.plan.cost_ms)[: config.kept]
        if not run.plan.cost_ms < reach_ms:
            break
    return best, [it.plan for it in best if it.plan.cost_ms < reach_ms]


def _guided(graph: UnitGraph, best: "Best", guidance: float) -> UnitGraph:
    """The graph with the best rollout's edge scores mixed into the affinities that annealing groups by."""
    scores = best.rollout.action.edge_scores.astype(np.float64)
    if len(scores) == 0 or scores.std() == 0:
        return graph
    learned = (scores - scores.mean()) / scores.std() * max(graph.affinity.std(), 1)
    return replace(graph, affinity=(1 - guidance) * graph.affinity + guidance * learned)


def _record_groups(search: Search, runs: Sequence["Best"]) -> None:
    """Give the plan the groups that the best rollout placed."""
    if runs:
        group = min(runs, key=lambda it: it.plan.cost_ms).rollout.inputs.group
        search.groups = np.unique(group[search.problem.op_unit], return_inverse=True)[1]
