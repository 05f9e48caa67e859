"""Simulates placements in a given op order: many at once in float32, or one in detail in float64."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from placer.graph.columns import Floats, Ints
from placer.simulator import kernels
from placer.simulator.execution import Execution
from placer.simulator.lanes import LANES, aligned_table
from placer.simulator.onloading import returning_bytes
from placer.simulator.problem import Placement, Problem
from placer.simulator.program import FETCH, RUN, SEND, LoweredOrder, lower

STEPS_PER_THREAD = 20_000
"""Less work than this, in steps times blocks of `LANES` placements, is not worth waking a thread."""

SIMULATORS: dict[str, str] = {
    "pipeline": "placer.simulator.pipeline.simulator:PipelineSimulator",
    "llama.cpp": "placer.simulator.llama_cpp.simulator:LlamaCppSimulator",
}
"""By runtime, the subclass of `Simulator` for one whose step is more than a pass through an order."""

_has_one_core = ContextVar("has_one_core", default=False)


class Scores(NamedTuple):
    """One entry per placement."""

    step_ms: Floats
    busy_ms: Floats  # the ops' mean finish, or the devices' mean load: it tells equal step times apart
    overflow_bytes: Floats  # summed over devices


class Transfers(NamedTuple):
    flow: Ints
    source: Ints
    target: Ints
    start_ms: Floats
    finish_ms: Floats


class Trace(NamedTuple):
    """What one simulation did at each step of its program."""

    steps: NDArray[np.void]
    placement: Placement
    passing: Ints  # by gate
    starts: Floats
    finishes: Floats


@dataclass(frozen=True, eq=False)
class Timeline:
    """One placement, simulated in float64. Times count from the start of their phase."""

    step_ms: float
    busy_ms: float
    overflow_bytes: float
    peak_bytes: Floats  # (devices,), without what each reserves
    queue_ms: Floats  # (devices,): when each is done, or its load in a pipeline
    trace: Callable[[], Trace]

    @property
    def start_ms(self) -> Floats:
        """(ops,)"""
        return self._op_times[0].copy()

    @property
    def finish_ms(self) -> Floats:
        """(ops,)"""
        return self._op_times[1].copy()

    @functools.cached_property
    def transfers(self) -> Transfers:
        steps, placement, passing, starts, finishes = self.trace()
        copies = (steps["kind"] == SEND) | (steps["kind"] == FETCH)
        sent = np.flatnonzero(copies & (passing[steps["gate"]] != 0))
        return Transfers(
            steps["subject"][sent].astype(np.int64),
            placement[steps["unit"][sent]].astype(np.int64),
            placement[steps["target"][sent]].astype(np.int64),
            starts[sent],
            finishes[sent],
        )

    def memory_changes(self, program: LoweredOrder) -> tuple[Ints, Placement, NDArray[np.void]]:
        """The allocations and frees that this placement makes: their `change_times`, devices and records."""
        trace = self.trace()
        made = trace.passing[program.changes["gate"]] != 0
        changes = program.changes[made]
        return program.change_times[made], trace.placement[changes["unit"]], changes

    @functools.cached_property
    def _op_times(self) -> tuple[Floats, Floats]:
        trace = self.trace()
        runs = np.flatnonzero(trace.steps["kind"] == RUN)
        step_of_op = np.empty_like(runs)
        step_of_op[trace.steps["subject"][runs]] = runs
        return trace.starts[step_of_op], trace.finishes[step_of_op]


class Simulator:
    """Trusts its caller: orders are valid, and placements hold only indices of devices."""

    def __init__(self, problem: Problem, threads: int | None = None) -> None:
        self.problem = problem
        self.threads = usable_cores() if threads is None else threads
        early_bytes = problem.prefetch_depth * problem.flows.size_bytes[problem.is_prefetched].max(initial=0)
        self._ample_bytes = float(problem.capacity_bytes.min() - early_bytes * problem.is_cpu.any())
        self._ample_bytes -= returning_bytes(problem.flows)
        self._lane_states: dict[int, kernels.State] = {}
        first_alike, last_alike = _alike_runs(problem)
        self.tables = kernels.Tables(
            _rules(problem.execution),
            problem.time_ms,
            problem.latency_ms,
            np.stack([problem.ms_per_byte, problem.pinned_ms_per_byte]),
            problem.is_pinned,
            problem.is_prefetched,
            problem.routing,
            problem.is_cpu,
            problem.capacity_bytes,
            first_alike,
            last_alike,
        )

    def lower(self, order: Ints | None = None) -> LoweredOrder:
        """What `score` and `timeline` need of an order; the default is the program's own."""
        return lower(self.problem, np.arange(len(self.problem.graph)) if order is None else order)

    def may_overflow(self, program: LoweredOrder) -> bool:
        """Whether some placement could be short of memory, for what it must hold or for prefetching."""
        return program.most_bytes > self._ample_bytes

    def score(self, program: LoweredOrder, placements: Placement) -> Scores:
        """Score (placements, units) in float32. A Fortran-ordered batch of whole blocks is not copied."""
        count, units = placements.shape
        blocks = -(-count // LANES)
        columns = placements.T
        if count % LANES:
            columns = np.empty((units, blocks * LANES), np.uint8)
            columns[:, :count], columns[:, count:] = placements.T, placements[-1][:, None]
        columns = np.ascontiguousarray(columns).reshape(units * blocks, LANES)
        results = np.empty((3, blocks * LANES))
        with_memory = self.may_overflow(program)

        def run(first: int, stop: int) -> None:
            devices, state = np.empty((units, LANES), np.uint8), self._lane_state(program)
            kernels.simulate_blocks(
                program, self.tables, columns, first, stop, devices, state, with_memory, results
            )

        threads = max(1, min(self.threads, blocks, blocks * len(program.steps) // STEPS_PER_THREAD))
        cuts = [blocks * thread // threads for thread in range(threads + 1)]
        others = [_pool(os.getpid()).submit(run, *cuts[thread : thread + 2]) for thread in range(1, threads)]
        run(cuts[0], cuts[1])
        for other in others:
            other.result()
        return Scores(*results[:, :count])

    def timeline(self, program: LoweredOrder, placement: Placement) -> Timeline:
        placement = placement.copy()
        state = self.state(program, wide=False, traced=True)
        kernels.simulate(program, self.tables, placement, state, True)
        step_ms, busy_ms, overflow_bytes = state.results.tolist()
        trace = Trace(program.steps, placement, state.passing, state.starts, state.finishes)
        peak_bytes, queue_ms = state.peaks.copy(), state.spans.copy()  # views would keep the trace alive
        return Timeline(step_ms, busy_ms, overflow_bytes, peak_bytes, queue_ms, lambda: trace)

    def _lane_state(self, program: LoweredOrder) -> kernels.State:
        """A pass leaves its state as it found it, so each thread keeps one while it is large enough."""
        thread = threading.get_ident()
        state = self._lane_states.get(thread)
        if state is None or len(state.arrivals) < program.slots or len(state.passing) < len(program.gates):
            state = self._lane_states[thread] = self.state(program, wide=True)
        return state

    def state(self, program: LoweredOrder, *, wide: bool, traced: bool = False) -> kernels.State:
        """Zeroed scratch space for one thread."""
        devices, traced_steps = self.problem.devices, len(program.steps) * traced
        rows = (
            devices,
            devices + 1,
            devices**2,
            devices * (1 + 2 * self.problem.prefetch_depth),
            program.slots,
            devices,
            devices,
            devices,
            3,
            traced_steps,
            traced_steps,
        )
        table = aligned_table(sum(rows)) if wide else np.zeros(sum(rows))
        tables = [table[first:stop] for first, stop in pairwise(accumulate(rows, initial=0))]
        passing, earlier = np.empty(len(program.gates), np.int64), np.empty(self.problem.units, np.int64)
        return kernels.State(passing, earlier, np.empty(self.problem.routing.modules, np.int64), *tables)


def simulator_for(problem: Problem) -> Simulator:
    """The simulator of the problem's runtime. Its `timeline` gives every figure that a plan reports."""
    kind: type[Simulator] = resolve_name(SIMULATORS.get(problem.runtime, f"{__name__}:Simulator"))
    return kind(problem)


@contextmanager
def one_core() -> Iterator[None]:
    """Searches that start in the block use no other thread."""
    token = _has_one_core.set(True)
    try:
        yield
    finally:
        _has_one_core.reset(token)


def usable_cores() -> int:
    if _has_one_core.get():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process, since a forked child inherits no threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix=f"placer-{process}")


def _rules(execution: Execution) -> int:
    if execution.is_pipelined:
        return kernels.PIPELINE
    if execution.rules.copies_block:
        return kernels.EAGER
    return kernels.SCHEDULED if execution.rules.links_queue else kernels.IDEAL


def _alike_runs(problem: Problem) -> tuple[Ints, Ints]:
    """For each device, the first and last of the consecutive devices that have the same links as it."""
    run = np.cumsum([0, *(not problem.have_same_links(*pair) for pair in pairwise(range(problem.devices)))])
    return np.searchsorted(run, run), np.searchsorted(run, run, side="right") - 1
