"""Activation checkpoints for the planner of any placement: those asked for, or the fewest that fit."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from placer.api.planners.request import Request
from placer.api.planners.units import plan_units
from placer.api.recording import record_of
from placer.api.saving import Saver
from placer.errors import InputError, NoFitError
from placer.graph.checkpoints import read_recompute, recomputable_blocks
from placer.search.driver import Budget
from placer.simulator.checkpointing import may_recompute
from placer.simulator.problem import Pins, problem_for, problem_of
from placer.simulator.program import least_bytes, lower
from placer.simulator.record import PlanRecord
from placer.simulator.simulator import Simulator

PROBE_EVALS = 500
"""For each number of blocks that is tried."""


def plan_with_checkpoints(request: Request, saver: Saver) -> PlanRecord:
    """The first blocks are recomputed first: by their turn, the backward pass has freed the later ones."""
    if request.recompute and request.target is not None:
        raise InputError(
            f"The target {request.target!r} cannot say what is recomputed. Leave out one of the two."
        )
    if request.recompute is not None:
        return plan_units(_with(request, read_recompute(request.graph, request.recompute)), saver)
    is_own = isinstance(request.method, str) and request.target is None and may_recompute(request.execution)
    blocks = recomputable_blocks(request.graph) if is_own else []
    if not blocks:
        return plan_units(request, saver)
    fewest = 0 if _could_fit(request, ()) else _fewest_that_could_fit(request, blocks)
    if not fewest:
        try:
            return plan_units(request, saver)
        except NoFitError:
            if (probe := _best_probe(request, blocks, 1)) is None:
                raise
    elif (probe := _best_probe(request, blocks, fewest, _probe(request, ()))) is None:
        return plan_units(_with(request, blocks), saver)
    start = (
        request.start if request.start is not None and request.start.recomputed == probe.recomputed else probe
    )
    return plan_units(_with(request, probe.recomputed)._replace(start=start), saver)


def _with(request: Request, modules: Sequence[str]) -> Request:
    return request._replace(execution=replace(request.execution, recomputed=tuple(modules)))


def _could_fit(request: Request, modules: Sequence[str]) -> bool:
    """Whether the accelerators, or the CPUs if there are none, have enough memory between them."""
    problem = problem_for(request.graph, request.machine, _with(request, modules).execution)
    room_bytes = problem.capacity_bytes[problem.is_cpu == problem.is_cpu.all()].sum()
    return least_bytes(lower(problem, np.arange(len(problem.graph)))) <= float(room_bytes)


def _fewest_that_could_fit(request: Request, blocks: Sequence[str]) -> int:
    """0 if recomputing every block would not be enough."""
    if not _could_fit(request, blocks):
        return 0
    return bisect_left(range(len(blocks)), True, 1, key=lambda count: _could_fit(request, blocks[:count]))


def _probe(request: Request, modules: Sequence[str]) -> PlanRecord | None:
    """A short search, or the baseline that was asked for."""
    method = "single" if request.method == "single" else "anneal"
    budget = Budget(evals=PROBE_EVALS, clock=request.budget.clock)
    short = _with(request, modules)._replace(
        method=method, budget=budget, has_limit=True, evaluator=None, policy=None, progress=lambda _: None
    )
    with suppress(NoFitError):
        return plan_units(short, _Silent(None, budget.clock))
    return None


class _Silent(Saver):
    def hold_interrupts(self) -> None:
        """Ctrl-C has to reach the search that follows a probe."""


def _best_probe(
    request: Request, blocks: Sequence[str], fewest: int, plain: PlanRecord | None = None
) -> PlanRecord | None:
    """Try ever more blocks, until a plan fits and the next is slower."""
    counts = sorted(
        {min(fewest + 2**power - 1, len(blocks)) for power in range(len(blocks).bit_length() + 1)}
    )
    best = None
    for count in counts:
        if (found := _probe(request, blocks[:count])) is None:
            continue
        if found.search is not None and found.search.stopped_by == "interrupt":
            raise KeyboardInterrupt
        found = _trimmed(found)
        if best is not None and found.step_ms >= best.step_ms:
            break
        best = found
    return min(filter(None, (plain, best)), key=lambda it: it.step_ms, default=None)


def _trimmed(record: PlanRecord) -> PlanRecord:
    """The same placement, with as few of its checkpoints on each device as that device needs."""
    pins, ops = Pins(record.op_devices, record.weight_devices), record.graph.ops

    def simulated(modules: Sequence[str]) -> PlanRecord:
        problem = problem_of(replace(record, recomputed=tuple(modules)), pins)
        placement, simulator = problem.placement_of(*pins), Simulator(problem)
        timeline = simulator.timeline(simulator.lower(), placement)
        return record_of(problem, placement, record.order, timeline, 0.0)

    device_of = dict(zip(ops.modules, record.op_devices.tolist(), strict=True))
    homes = {
        path: next(device for module, device in device_of.items() if f"{module}.".startswith(f"{path}."))
        for path in record.recomputed
    }
    kept = list(record.recomputed)
    for device in set(homes.values()):
        own = [path for path in kept if homes[path] == device]

        def without(count: int, own: list[str] = own, kept: list[str] = kept) -> list[str]:
            return [path for path in kept if path not in own[count:]]

        kept = without(bisect_left(range(len(own)), True, key=lambda count: simulated(without(count)).fits))
    return simulated(kept)
