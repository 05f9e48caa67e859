"""An annealing chain: a current plan, and four operators on it: step, reorder, reschedule and sweep."""

import numpy as np

from placer.graph.columns import Floats, Ints, Ragged
from placer.search.anneal.config import BUDGET, MOVES, OPERATORS, WINDOW
from placer.search.anneal.moves import Groups, Moves, moved, one_each
from placer.search.anneal.sweep import anneal_windows, full_sweep
from placer.search.driver import ROUNDING, Candidate, Search
from placer.search.list_scheduling import UNPLACED, ListScheduler, Schedule
from placer.simulator.problem import Placement, Problem, typical_link
from placer.simulator.rng import new_rng_state


def energy_ms(candidate: Candidate) -> float:
    """What annealing minimises: the cost, plus a term that tells equal costs apart."""
    return candidate.cost_ms + MOVES.tie_break * candidate.timeline.busy_ms


def is_roomy(problem: Problem, candidate: Candidate) -> bool:
    return bool((candidate.timeline.peak_bytes <= MOVES.roomy_share * problem.capacity_bytes).all())


class Chain:
    def __init__(self, search: Search, scheduler: ListScheduler, start: Candidate) -> None:
        self.search, self.scheduler = search, scheduler
        self._candidate: Candidate | None = None
        self._is_roomy = search.is_simulated
        self._adopt(start)

    @property
    def candidate(self) -> Candidate:
        """The current plan, simulated exactly when first needed."""
        if self._candidate is None:
            self._adopt(self.search.exact(self.placement, self.order))
        assert self._candidate is not None
        return self._candidate

    def step(self, groups: Groups, moves: Moves, temperature: float = 0.0) -> None:
        """Score each move alone, then make the best combination of those that pass the Metropolis test."""
        rng, gains_ms = self.search.rng, self._gains_ms(groups, moves)
        share = np.minimum(groups.work[moves.group] * self.search.problem.devices, 1)
        allowance_ms = rng.exponential(temperature * self._step_ms * share) * (gains_ms != 0)
        passing = np.argsort(-(gains_ms + allowance_ms))[: np.count_nonzero(gains_ms + allowance_ms > 0)]
        moves = moves.only(passing)
        if len(passing) == 1:
            self._go(self._moved(groups, moves, one_each(1))[1], self.energy_ms - gains_ms[passing[0]])
        elif len(passing) > 1:
            # The gains of distant moves add up, so try random sets of every size, favouring better moves.
            # The first set is the best move alone.
            sizes = len(passing) ** np.linspace(0, 1, MOVES.combinations)[:, None]
            odds = np.minimum(sizes / np.arange(1, len(passing) + 1) / 2, 0.8)
            chosen = rng.random(odds.shape) < odds
            chosen[0], chosen[::2, 0] = False, True
            chosen[~chosen.any(axis=1), 1] = True
            placements = self._moved(groups, moves, Ragged.where(chosen))
            energies_ms = self._score(placements)
            allowances_ms = (chosen * allowance_ms[passing]).sum(axis=1) / np.sqrt(chosen.sum(axis=1))
            lane = (energies_ms - allowances_ms).argmin()
            if np.isfinite(energies_ms[lane]):
                self._go(placements[lane], energies_ms[lane])

    def reorder(self) -> None:
        """Pack the order against the end and back, half of the time after new priorities for a stretch."""
        problem, rng, scheduler = self.search.problem, self.search.rng, self.scheduler
        order = self.order.ops
        if rng.random() < 0.5:
            op_ms = problem.time_ms[np.arange(len(order)), self.placement[problem.op_unit]]
            op_ms = op_ms * rng.lognormal(0, OPERATORS.rank_noise * rng.random(), len(op_ms))
            tail_share, order = rng.choice(OPERATORS.tail_shares), order.copy()
            ranks = tail_share * scheduler.upward_ranks(op_ms, *typical_link(problem), self.placement)
            ranks -= (1 - tail_share) * scheduler.downward_ranks(op_ms)
            stretch = order[self._stretch(OPERATORS.reorder_range)]
            stretch[:] = stretch[np.lexsort((-ranks[stretch], problem.sections[stretch]))]
            order = scheduler.schedule(order, self.placement, with_host=True).order
        order = scheduler.schedule(order, self.placement, backwards=True).order
        self._try(*scheduler.schedule(order, self.placement, with_host=True))

    def reschedule(self) -> None:
        """Ruin and recreate: the list scheduler chooses new devices for a random stretch of the order."""
        problem, rng, scheduler = self.search.problem, self.search.rng, self.scheduler
        ops, opened = self.order.ops, self.placement.copy()
        opened[problem.op_unit[ops[self._stretch(OPERATORS.stretch_range)]]] = UNPLACED
        backwards = scheduler.schedule(ops, opened, backwards=True)
        kept = opened if rng.random() < 0.5 else backwards.placement
        self._try(*scheduler.schedule(backwards.order, kept, with_host=True))

    def sweep(self) -> None:
        """Anneal windows along a stretch of the order. A move counts as a fraction of an evaluation."""
        search, plan, ops = self.search, self.candidate, len(self.order.ops)
        sweep = full_sweep(ops)
        evals = sweep.windows * sweep.width / ops
        moves = int(min(sweep.moves, (search.budget.evals - search.evals) / MOVES.min_rounds / evals))
        if moves == 0 or not search.is_simulated:
            return
        spare = ops - sweep.ops
        sweep = sweep._replace(
            first=int(search.rng.integers(max(spare, 0) + sweep.width // 2)) * (ops > BUDGET.small_ops),
            moves=moves,
            temperature=sweep.temperature * WINDOW.temperature_spread ** search.rng.uniform(-1, 1),
        )
        free_bytes = search.problem.capacity_bytes - plan.timeline.peak_bytes
        start, rng_state = Schedule(plan.placement, plan.order.ops), new_rng_state(search.rng)
        placement, order = anneal_windows(self.scheduler, start, free_bytes, sweep, rng_state)
        search.evals += int(moves * evals)
        backwards = self.scheduler.schedule(order, placement, backwards=True)
        self._try(*self.scheduler.schedule(backwards.order, placement, with_host=True))

    def _stretch(self, size_range: int) -> slice:
        """Random positions in the order. The longest stretch is `size_range` times the shortest."""
        rng, ops = self.search.rng, len(self.order.ops)
        length = int(2 * ops / min(ops, size_range) ** rng.random())
        first = rng.integers(1 - length, ops)
        return slice(max(first, 0), first + length)

    def _gains_ms(self, groups: Groups, moves: Moves) -> Floats:
        energies_ms = self._score(self._moved(groups, moves, one_each(len(moves.group))))
        if np.isinf(energies_ms[0]):
            return np.full(len(moves.group), -np.inf)
        self.energy_ms = float(energies_ms[0])
        gains_ms = energies_ms[0] - energies_ms[1:]
        return np.where(abs(gains_ms) < ROUNDING * self.energy_ms, 0, gains_ms)

    def _try(self, placement: Placement, ops: Ints) -> None:
        """Go to this plan unless it is worse."""
        search, limit_ms = self.search, self.energy_ms * (1 + ROUNDING)
        order = search.prepare(ops) if search.problem.order_is_free else self.order
        if search.is_simulated and search.evals < search.budget.evals:
            cost_ms, busy_ms = search.quick_cost(placement, order)  # most tries fail
            is_best = search.best is not None and cost_ms < search.best.cost_ms
            if cost_ms + MOVES.tie_break * busy_ms > limit_ms and not is_best:
                search.evals += 1
                return
        candidate = search.evaluate(placement, order)
        if energy_ms(candidate) <= limit_ms or candidate is search.best:
            self._adopt(candidate)

    def _moved(self, groups: Groups, moves: Moves, lanes: Ragged) -> Placement:
        return moved(groups, self.placement, self.search.problem.allowed, moves, lanes)

    def _score(self, placements: Placement) -> Floats:
        scores = self.search.score_lanes(placements, self.order, with_memory=not self._is_roomy)
        return self.search.cost_ms(scores) + MOVES.tie_break * scores.busy_ms

    def _adopt(self, candidate: Candidate) -> None:
        self._candidate, self.placement, self.order = candidate, candidate.placement, candidate.order
        self.energy_ms, self._step_ms = energy_ms(candidate), candidate.timeline.step_ms
        self._is_roomy &= is_roomy(self.search.problem, candidate)

    def _go(self, placement: Placement, new_energy_ms: float) -> None:
        self.placement, self.energy_ms, self._candidate = placement.copy(), float(new_energy_ms), None
