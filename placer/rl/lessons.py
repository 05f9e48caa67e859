"""A *lesson* is pre-training's unit of work: one graph, practised on several machines."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from placer.graph.graph import Graph
from placer.rl.agents import agent_named
from placer.rl.curriculum import random_graph, random_problem
from placer.rl.hardware import COMPILED, Hardware
from placer.rl.networks import Features
from placer.rl.policy import Course
from placer.rl.scene import regime_of
from placer.rl.stopwatch import Stopwatch
from placer.search.driver import Budget, Search
from placer.search.listing import ListScheduler
from placer.search.sharing import speeds
from placer.search.single import single
from placer.simulator.problem import Problem
from placer.simulator.simulator import Simulator

PROBLEMS = 32
"""Tracing a model takes about as long as practising on this many."""

LEAST_ROOM = 1.08
"""A problem is skipped if one device alone is within this of the bound."""


class Outcome(NamedTuple):
    change: Features  # to the weights
    samples: int
    over_bound: list[float]  # each problem's best sample that fits, over `_quick_bound_ms`
    seconds: dict[str, float]  # by stage


@dataclass(frozen=True, eq=False)
class Tutor:
    """A lesson depends on the course, its number and the weights alone, so any worker can give it."""

    course: Course
    graphs: tuple[Graph, ...] = ()  # none for generated ones
    hardware: Hardware = COMPILED

    def lesson(self, number: int, weights: Features) -> Outcome:
        watch, agent = Stopwatch(), agent_named(self.course.agent)
        rng = np.random.default_rng([self.course.seed, number])
        graph = self.graphs[rng.integers(len(self.graphs))] if self.graphs else random_graph(rng)
        change, samples, over_bound = np.zeros_like(weights), 0, []
        for _ in range(PROBLEMS):
            problem = random_problem(graph, rng)
            simulator, bound_ms = Simulator(problem, threads=1), _quick_bound_ms(problem)
            alone, search = (Search(simulator, Budget(), int(rng.integers(2**63))) for _ in range(2))
            single(alone)
            watch.charge("problems")
            if alone.best is None or alone.best.cost_ms <= LEAST_ROOM * bound_ms:
                continue
            regime = regime_of(problem)
            suggested = agent.practise(search, weights[regime], self.hardware, watch)
            samples += search.evals
            # Where no sample beats one device, the gradient would only teach the agent to give up.
            if search.best is not None and search.best.cost_ms < 0.99 * alone.best.cost_ms:
                change[regime] += suggested
            if search.best is not None and search.best.fits and bound_ms > 0:
                over_bound.append(search.best.cost_ms / bound_ms)
        return Outcome(change, samples, over_bound, watch.seconds)


def _quick_bound_ms(problem: Problem) -> float:
    """The work shared perfectly, or the longest path. The proven bound would take longer than practice."""
    shared_ms = float(1 / speeds(problem).sum())
    if problem.objective == "throughput":
        return shared_ms
    return max(shared_ms, ListScheduler(problem).upward_ranks(problem.time_ms.min(axis=1), 0.0, 0.0).max())
