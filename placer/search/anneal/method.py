"""`anneal`: multi-start simulated annealing, then local search. `hierarchical` adds its rollouts."""

from collections.abc import Callable, Sequence

from placer.search.anneal.balancing import balance
from placer.search.anneal.config import BUDGET
from placer.search.anneal.last_pass import local_search, tidy
from placer.search.anneal.layouts import best_layout
from placer.search.anneal.multi_start import run_chains
from placer.search.anneal.parallel import parallel_search
from placer.search.anneal.simplify import SHARE, simplify
from placer.search.anneal.starts import starting_plans
from placer.search.driver import Candidate, Search
from placer.search.grouping import UnitGraph, unit_graph
from placer.search.list_scheduling import ListScheduler
from placer.search.partition.method import best_partition
from placer.search.pipeline.splits import Splitter

Rollouts = Callable[[Search], tuple[list[Candidate], UnitGraph]]
"""Spends part of a search's budget. Returns more plans to start from, and the affinities to group by."""

Learner = Callable[[ListScheduler, UnitGraph, float], Rollouts | None]
"""Called once, after the starts, with the cost that rollouts have to come near.

Parallel searches share its result, which is None to do without.
"""


def refine(
    search: Search,
    baselines: list[Candidate],
    learner: Learner | None = None,
    extra: Sequence[Candidate] = (),
) -> None:
    """The plans `extra` are starts even if the baselines beat them."""
    problem, spent = search.problem, search.fraction
    is_pipelined = problem.execution.is_pipelined
    scheduler, graph = ListScheduler(problem), unit_graph(problem)
    splitter = Splitter(problem, graph)
    search.stage = "starts"
    starts = starting_plans(search, graph, splitter, baselines) + list(extra)
    if search.best is None or not starts:
        return
    # The next starts are hard to beat at once, but annealing often takes a rollout further.
    rough_ms = search.best.cost_ms
    starts += best_partition(search, scheduler, graph)
    starts += best_layout(search, scheduler, graph)
    rollouts = None if learner is None or search.done else learner(scheduler, graph, rough_ms)

    end = 1 - (1 - spent) * SHARE * (search.penalty is not None)

    def run(own: Search) -> None:
        own.stage = "learning"
        learned, guide = ([], graph) if rollouts is None or own.done else rollouts(own)
        own.stage, used = "annealing", own.fraction
        share = BUDGET.pipeline_chains_share if is_pipelined else BUDGET.chains_share
        run_chains(own, scheduler, guide, starts + learned, used + (end - used) * share)
        own.take_parallel_best()
        own.stage, until = "last pass", spent + (end - spent) * BUDGET.last_pass_until
        if is_pipelined:
            balance(own, guide, splitter, until)
        else:
            local_search(own, scheduler, graph, until)

    with parallel_search(search, run):
        run(search)
    if search.penalty is not None:
        simplify(search, graph, [*baselines, *extra])
        local_search(search, scheduler, graph, spent + (1 - spent) * BUDGET.last_pass_until)
    tidy(search, graph)
