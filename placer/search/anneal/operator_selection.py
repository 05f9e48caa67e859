"""Adaptive operator selection.

Each of annealing's four operators gets time in proportion to its recent improvement. Cost is counted in runs
of the list scheduler, not in seconds, so that seeded runs repeat.
"""

from collections.abc import Callable

import numpy as np

from placer.search.anneal.chain import Chain
from placer.search.anneal.config import BUDGET, OPERATORS
from placer.search.anneal.sweep import full_sweep
from placer.simulator.problem import Problem


class OperatorSelector:
    def __init__(self, problem: Problem, move_cost: float) -> None:
        ops, sweep = len(problem.graph), full_sweep(len(problem.graph))
        can_sweep = problem.order_is_free and len(problem.graph.phases) == 1
        # No window holds a forward op and its backward op, so a sweep could only reorder them.
        can_sweep &= ops <= BUDGET.large_ops or not problem.graph.ops.stage.any()
        can_reschedule = not problem.execution.is_pipelined and problem.stage_edges is None
        self._usable = np.array([True, problem.order_is_free, can_reschedule, can_sweep])
        # A move in a window costs about what a list schedule spends on one op.
        sweep_cost = 1 + sweep.windows * sweep.moves / (ops + OPERATORS.schedule_overhead_ops)
        self._costs = np.array([move_cost, OPERATORS.reorder_cost, 1, sweep_cost])
        self._decay = OPERATORS.decay ** np.clip(ops / OPERATORS.decay_ops, 1, 20)
        self._min_shares = np.array(
            OPERATORS.large_min_shares if ops > BUDGET.large_ops else OPERATORS.min_shares
        )
        self._gains, self._spent = np.zeros(4), np.ones(4)
        self._credit = self._usable * self._costs * (0, 1, 1, 1)  # so that the first round tries each

    def run_round(self, chain: Chain, move: Callable[[], None]) -> None:
        """Call `move` once, and then the chain's other operators as often as their shares allow."""
        rates, min_shares = self._gains / self._spent, self._min_shares
        shares = min_shares + (1 - min_shares.sum()) * rates / (rates.sum() + 1e-300)
        self._credit += self._usable * self._costs[0] * shares / shares[0]
        self._gains *= self._decay
        self._spent *= self._decay
        for kind, operator in enumerate((move, chain.reorder, chain.reschedule, chain.sweep)):
            while self._credit[kind] >= self._costs[kind] * (1 - 1e-9) and not chain.search.done:
                before_ms = chain.energy_ms
                operator()
                self._credit[kind] -= self._costs[kind]
                self._spent[kind] += self._costs[kind]
                self._gains[kind] += max(before_ms - chain.energy_ms, 0) / max(before_ms, 1e-300)
