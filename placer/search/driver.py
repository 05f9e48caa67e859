"""Methods propose; `Search` scores, and owns the budget, the best plan and the history."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from placer.errors import InputError
from placer.graph.columns import Bools, Floats, Ints
from placer.search.clock import Clock
from placer.search.convergence import Convergence
from placer.search.grouping import fixed_groups, unit_graph
from placer.search.orders import Order as Order
from placer.search.penalty import Amount, Penalty
from placer.simulator.problem import Placement, Problem, check_order
from placer.simulator.record import Improvement
from placer.simulator.simulator import Scores, Simulator, Timeline
from placer.simulator.stages import are_pipelines

ROUNDING, EXACT_ROUNDING = 1e-6, 1e-9
"""Relative differences in step time that count as none: in float32 batches, and in float64 simulations."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A placement in an order, simulated exactly."""

    placement: Placement
    order: Order
    timeline: Timeline
    cost_ms: float  # the step time, with the penalties for complexity and for overflowing

    @property
    def fits(self) -> bool:
        return self.timeline.overflow_bytes == 0


class Progress(NamedTuple):
    """What a progress callback is told."""

    fraction: float
    evals: int
    best_ms: float | None  # None until something fits
    stage: str


@dataclass(frozen=True)
class Budget:
    seconds: float = math.inf
    evals: float = math.inf
    clock: Clock = field(default_factory=Clock)
    convergence: Convergence | None = None  # may end the search before `seconds`

    @property
    def limit_seconds(self) -> float:
        return self.seconds if self.convergence is None else min(self.seconds, self.convergence.seconds)


class Search:
    """What a method is handed. A method calls `score` until `done`, and returns nothing."""

    is_simulated = True

    def __init__(
        self,
        simulator: Simulator,
        budget: Budget,
        seed: int = 0,
        lower_bound_ms: float = 0.0,
        on_progress: Callable[[Progress], None] | None = None,
        relaxed: Problem | None = None,
    ) -> None:
        self.simulator = simulator
        self.problem: Problem = simulator.problem
        self.relaxed = relaxed or self.problem  # weights may live anywhere; the lower bound is for this
        self.tied = simulator  # each weight stays with its first reader; the baselines use this
        self.budget = budget
        self.rng = np.random.default_rng(seed)
        self.lower_bound_ms = lower_bound_ms
        self.stage = "search"  # a method may name its steps, for the history
        self.groups: Ints | None = None  # by op: a method that groups may leave its grouping for the plan
        self.parallel: Search | None = None  # a search of the same problem in another thread
        self.annealer: Callable[[Search], None] | None = None  # for `anneal`; the core cannot import it
        self.penalty: Penalty | None = None
        self.evals = 0
        self.best: Candidate | None = None
        self.fastest: Candidate | None = None  # of those that fit; the best, unless there is a penalty
        self.history: list[Improvement] = []
        self.program_order = self.prepare(np.arange(len(self.problem.graph)))
        self._on_progress, self._shown = on_progress, 0.0
        self.slowest_ms = _slowest_ms(self.problem)
        self._percent_bytes = max(float(self.problem.capacity_bytes.max()), 1.0) / 100

    @property
    def stopped_by(self) -> str | None:
        if self.fastest_ms <= self.lower_bound_ms * (1 + EXACT_ROUNDING):
            return "bound"
        if self.evals >= self.budget.evals:
            return "evals"
        return "time" if self.budget.clock.seconds >= self.budget.limit_seconds else None

    @property
    def fastest_ms(self) -> float:
        return math.inf if self.fastest is None else self.fastest.timeline.step_ms

    @property
    def done(self) -> bool:
        """Whether to stop. It is false until one placement has been scored."""
        return (self.best is not None or self.evals > 0) and self.stopped_by is not None

    @property
    def fraction(self) -> float:
        """How much of the budget is spent, from 0 to 1."""
        seconds, limit = self.budget.clock.seconds, self.budget.limit_seconds
        return min(1.0, max(self.evals / self.budget.evals, seconds / limit if limit else 1.0))

    def score(self, placements: ArrayLike, order: ArrayLike | None = None) -> Floats:
        """The cost in ms of each of (placements, units), in `order` (op indices) or the program's own.

        A cost is the step time of a placement that fits. One that overflows costs more than any that
        fits, and the more the further over it is. One that `problem.allowed` forbids costs infinity. One that
        is past the budget gets its simulated cost, but cannot become the plan.
        """
        batch = self._checked(placements)
        prepared = self.program_order
        if order is not None:
            check_order(self.problem, np.asarray(order))
            prepared = self.prepare(np.asarray(order, np.int64))
        before, costs_ms = self.evals, self.cost_ms(self.score_lanes(batch, prepared))
        if len(late := batch[self.evals - before :]):
            scores = self.simulator.score(prepared.program, late)
            costs_ms[-len(late) :] = self.cost_ms(scores) + np.where(self._are_allowed(late), 0, np.inf)
        return costs_ms

    def grouped(self, groups: int) -> Ints:
        """(units,): each unit's group, among at most this many connected groups of about equal work."""
        if not isinstance(groups, Integral) or groups < 1:
            raise InputError(f"The number of groups is a whole number from 1 up, not {groups!r}.")
        group = np.unique(fixed_groups(unit_graph(self.problem), int(groups)), return_inverse=True)[1]
        self.groups = group[self.problem.op_unit]
        return group

    def anneal(self) -> None:
        """Spend the rest of the budget on annealing, from the best plan so far and the usual starts."""
        assert self.annealer is not None
        self.annealer(self)

    def prepare(self, ops: Ints) -> Order:
        return Order(self.problem, ops)

    def score_lanes(self, placements: Placement, order: Order, *, with_memory: bool = True) -> Scores:
        """`score` without its checks, returning all the scores. A new best is always checked for memory.

        The step times include the complexity penalty.
        """
        program = order.program if with_memory else order.timing
        count = int(max(0, min(len(placements), self.budget.evals - self.evals)))
        scores = np.full((3, len(placements)), np.inf)
        if count:
            scores[:, :count] = self.simulator.score(program, placements[:count])
            self.evals += count
            scores[0, :count] = self.penalised_ms(scores[0, :count], placements[:count])
        scores[0, ~self._are_allowed(placements)] = np.inf
        costs_ms = self.cost_ms(Scores(*scores))
        # Batches are scored in float32, so only an exact simulation can make a placement the best.
        while costs_ms.min(initial=np.inf) < self._best_ms * (1 - ROUNDING):
            lane = costs_ms.argmin()
            candidate = self.exact(placements[lane], order)
            self.offer(candidate)
            if candidate.fits or scores[2, lane]:
                break
            scores[2, lane], costs_ms[lane] = candidate.timeline.overflow_bytes, np.inf
        self._report()
        return Scores(*scores)

    def evaluate(self, placement: Placement, order: Order) -> Candidate:
        """Score one placement exactly. Past the budget of evaluations it cannot become the best."""
        candidate = self.exact(placement, order)
        if self.evals < self.budget.evals:
            self.evals += 1
            self.offer(candidate)
            self._report()
        return candidate

    def exact(self, placement: Placement, order: Order) -> Candidate:
        """Simulate one placement in float64, without counting an evaluation or keeping it as the best."""
        simulator, placement = self.simulator, placement.copy()
        # Many candidates are kept, and few are asked for their traces, which are large. So they run again.
        timeline = replace(
            simulator.timeline(order.program, placement),
            trace=lambda: simulator.timeline(order.program, placement).trace(),
        )
        step_ms = self.penalised_ms(np.array([timeline.step_ms]), placement[None], timeline.peak_bytes)
        cost_ms = float(step_ms[0]) + self._overflow_ms(timeline.overflow_bytes)
        if not are_pipelines(self.problem, placement[None])[0]:
            cost_ms = math.inf
        return Candidate(placement, order, timeline, cost_ms)

    def offer(self, candidate: Candidate, *, wins_ties: bool = False) -> None:
        """Keep a candidate if it is the best so far."""
        step_ms = candidate.timeline.step_ms
        if candidate.fits and candidate.cost_ms < math.inf and step_ms < self.fastest_ms:
            self.fastest = candidate
            if self.budget.convergence is not None:
                is_split = bool(np.ptp(candidate.placement))
                self.budget.convergence.note(self.budget.clock.seconds, step_ms, is_split)
        is_better = candidate.cost_ms < self._best_ms * (1 - EXACT_ROUNDING)
        if is_better or (wins_ties and candidate.cost_ms <= self._best_ms < math.inf):
            self.best = candidate
        if is_better and candidate.fits:
            while self.history and self.history[-1].step_ms <= step_ms:  # it was passed over
                self.history.pop()
            self.history.append(Improvement(self.budget.clock.seconds, self.evals, step_ms, self.stage))

    def set_penalty(self, penalty: Penalty | None) -> None:
        """Candidates from before keep their old costs, so simulate them again to compare them."""
        self.penalty, slowest_ms = penalty, _slowest_ms(self.problem)
        self.slowest_ms = slowest_ms if penalty is None else penalty.most_ms(slowest_ms)
        if self.best is not None:
            self.best = self.exact(self.best.placement, self.best.order)

    def penalised_ms(
        self, step_ms: Floats, placements: Placement, peak_bytes: Floats | None = None
    ) -> Floats:
        """Batches have no peaks of their own, so they take those of the best plan."""
        if self.penalty is None:
            return step_ms
        if peak_bytes is None and self.best is not None:
            peak_bytes = self.best.timeline.peak_bytes
        return self.penalty.penalised_ms(step_ms, placements, peak_bytes)

    def quick_cost(self, placement: Placement, order: Order) -> tuple[float, float]:
        """The cost if the plan fits, and its tie-break. Leaving memory out takes a third of the time."""
        timeline = self.simulator.timeline(order.timing, placement)
        return float(self.penalised_ms(np.array([timeline.step_ms]), placement[None])[0]), timeline.busy_ms

    def offer_baseline(self, name: str, found: Candidate) -> None:
        """Even a gain within rounding counts here, so that no baseline reads as faster than the plan."""
        self.stage = name
        self.offer(found, wins_ties=self.best is not None and found.cost_ms < self.best.cost_ms)

    def take_parallel_best(self) -> None:
        if self.parallel is not None and (found := self.parallel.best) is not None:
            stage, self.stage = self.stage, self.parallel.stage
            self.offer(found)
            self.stage = stage

    def cost_ms(self, scores: Scores) -> Floats:
        return scores.step_ms + self._overflow_ms(scores.overflow_bytes)

    def _are_allowed(self, placements: Placement) -> Bools:
        """(placements,): the constraints that the simulator does not see in the ops' times."""
        units = self.problem.units_without_ops
        homes = self.problem.allowed[units, placements[:, units]].all(axis=1)
        return np.asarray(homes & are_pipelines(self.problem, placements))

    def _overflow_ms(self, overflow_bytes: Amount) -> Amount:
        return self.slowest_ms * ((overflow_bytes > 0) + overflow_bytes / self._percent_bytes)

    @property
    def _best_ms(self) -> float:
        return math.inf if self.best is None else self.best.cost_ms

    def _report(self) -> None:
        if self._on_progress is not None:
            best_ms = self.best.timeline.step_ms if self.best is not None and self.best.fits else None
            self._shown = max(self._shown, self.fraction)  # a limit that moves must not turn the bar back
            self._on_progress(Progress(self._shown, self.evals, best_ms, self.stage))

    def _checked(self, placements: ArrayLike) -> Placement:
        batch, problem = np.atleast_2d(placements), self.problem
        if batch.ndim != 2 or batch.shape[1] != problem.units or batch.dtype.kind not in "iub":
            raise InputError(
                f"A batch holds integers, in the shape (placements, {problem.units}): one device for each of "
                f"the problem's units. This one holds {batch.dtype}, in the shape {batch.shape}."
            )
        if batch.size and not 0 <= batch.min() <= batch.max() < problem.devices:
            raise InputError(
                f"A placement holds indices of devices, from 0 to {problem.devices - 1}. "
                f"This batch goes from {batch.min()} to {batch.max()}."
            )
        return batch.astype(np.uint8, copy=False)


Method = Callable[[Search], None]


def _slowest_ms(problem: Problem) -> float:
    """More than any step can take: every op, issue and transfer at its slowest, one after another."""
    ops_ms = np.where(np.isinf(problem.time_ms), 0, problem.time_ms).max(axis=1) + problem.issue_ms
    transfers_ms = problem.latency_ms.max() + problem.flows.size_bytes * problem.ms_per_byte.max()
    total_ms = ops_ms.sum() + 2 * problem.devices * transfers_ms.sum()
    return float(total_ms * problem.graph.op_repeats.max() + 1e-3)
