"""When a search ends if it was given no limit: once it stops gaining, or is close enough to the bound.

The time limit moves with each gain. Annealing cools by the share of the limit that is spent, so a search that
stalls goes on to finer moves, and one that gains again gets time for coarse ones.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ConvergenceConfig:
    least_gain: float = 0.003  # a smaller share of the step is not worth waiting for
    growth: float = 4.0  # the search lasts this many times as long as it took to make its last gain ...
    patience_seconds: float = 2.0  # ... and at least this much longer,
    patience_seconds_per_op: float = 1e-3  # or this much, since a large graph's moves are slow
    near_share: float = 0.25  # of that patience, for a split that is already near the bound
    # Annealing gets a short trial against a planner's plan, to save this share of the prediction's error.
    trial_gain: float = 0.15
    trial_gap: float = 3.0  # in prediction errors: further from the bound, a trial could miss too much
    trial_seconds: float = 0.5
    trial_seconds_per_op: float = 1e-4


CONFIG = ConvergenceConfig()


@dataclass
class Convergence:
    """Parallel searches share one."""

    ops: int
    near_ms: float  # a step this short is within the prediction's error of the bound
    fastest_ms: float = math.inf  # at the last gain that counted
    seconds: float = math.inf  # the limit for now; there is none until a plan fits

    @property
    def is_near(self) -> bool:
        return self.fastest_ms <= self.near_ms

    @property
    def trial_seconds(self) -> float:
        return max(CONFIG.trial_seconds, CONFIG.trial_seconds_per_op * self.ops)

    def end(self) -> None:
        self.seconds = 0.0

    def note(self, now_seconds: float, step_ms: float, is_split: bool) -> None:
        """Take account of a plan that fits, and is the fastest so far."""
        is_near = step_ms <= self.near_ms
        if self.seconds == 0 or (is_near and not is_split):  # no split could save enough to be chosen
            self.end()
        elif step_ms > self.fastest_ms * (1 - CONFIG.least_gain):
            return
        else:
            patience = max(CONFIG.patience_seconds, CONFIG.patience_seconds_per_op * self.ops)
            patience *= CONFIG.near_share if is_near else 1
            self.seconds = max(now_seconds * CONFIG.growth, now_seconds + patience)
        self.fastest_ms = step_ms
