"""A second search on another core, which exchanges best plans with the first.

Small batches gain little from more threads, whereas two searches score over 1.5 times as many placements and
try two coarse layouts. The result depends on timing, so a search with a budget of evaluations runs alone.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from placer.search.anneal.config import BUDGET
from placer.search.driver import Search
from placer.simulator.simulator import Simulator


class _ParallelSearch(Search):
    is_cancelled = False

    @property
    def stopped_by(self) -> str | None:
        return "time" if self.is_cancelled else super().stopped_by


@contextmanager
def parallel_search(search: Search, method: Callable[[Search], None]) -> Iterator[None]:
    """Run `method` in a second thread during the block, if possible. `search` ends with the better plan."""
    threads = search.simulator.threads
    is_timed = search.is_simulated and search.budget.evals == math.inf
    if not is_timed or threads < 2 or len(search.problem.graph) > BUDGET.large_ops or search.done:
        yield
        return
    simulator, seed = Simulator(search.problem, threads // 2), int(search.rng.integers(2**63))
    other = _ParallelSearch(simulator, search.budget, seed, search.lower_bound_ms)
    other.set_penalty(search.penalty)
    other.best, other.parallel, search.parallel = search.best, search, other
    search.simulator.threads -= simulator.threads
    with ThreadPoolExecutor(1, "placer-parallel") as pool:
        running = pool.submit(method, other)
        try:
            yield
        finally:
            other.is_cancelled = True
            running.result()
            search.take_parallel_best()
            if other.fastest is not None:
                search.offer(other.fastest)
            search.evals += other.evals
            search.simulator.threads, search.parallel = threads, None
