"""`simulate`: what a given placement costs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from placer.api.disk_plans import with_expert_cache
from placer.api.plan import Plan
from placer.api.plan.assignments import Assignment, kept_pins, read_assignment
from placer.api.recording import checked_execution, checked_inputs, record_of
from placer.cost.memory import Margin
from placer.cost.profile import Profile
from placer.cost.profiled import with_profile
from placer.cost.signatures import does_work
from placer.errors import InputError, did_you_mean, some_of
from placer.files import PathLike
from placer.graph.checkpoints import Recompute, read_recompute
from placer.graph.columns import Ints
from placer.graph.graph import Graph
from placer.machine.machine import Machine
from placer.report.schedule import replayed
from placer.search.baselines.single import nearest_allowed
from placer.search.offload.accelerate import read_device_map
from placer.simulator.bounds import lower_bound_ms
from placer.simulator.llama_cpp.assigning import assigned_layout
from placer.simulator.llama_cpp.layout import Site
from placer.simulator.llama_cpp.parsing import parse_flags
from placer.simulator.pipeline.simulator import with_schedule
from placer.simulator.problem import FREE, Pins, Placement, Problem, check_order, problem_for
from placer.simulator.record import PlanRecord
from placer.simulator.segments import for_pins
from placer.simulator.simulator import simulator_for


def simulate(
    graph: Graph,
    machine: Machine | PathLike,
    devices: Assignment | None = None,
    *,
    weights: Assignment | None = None,
    order: Iterable[str] | None = None,
    device_map: object = None,
    objective: str = "latency",
    runtime: str | None = None,
    margin: Margin = None,
    profile: Profile | PathLike | None = None,
    microbatches: int = 1,
    schedule: str | None = None,
    recompute: Recompute = None,
    llama_cpp: str | Sequence[str] | None = None,
) -> Plan:
    """The plan that puts ops on `devices` (default: the first device), whether or not it fits.

    `devices` and `weights` are one device's name, or a mapping from names, module paths or globs, where
    the most specific key wins. A weight defaults to its first reader's device, and `order` to the
    program's own. `profile` replaces estimated op times with measured ones. `device_map` stands for
    `devices` and `weights`, and is read as accelerate reads it. `microbatches`, `schedule` and `recompute`
    are as in `place`, except that nothing is recomputed by default.
    For a GGUF graph, `llama_cpp` is llama.cpp's flags, which by default put every layer on the GPUs.
    """
    graph, machine = checked_inputs(graph, machine, margin)
    machine = with_profile(machine, graph, profile)
    execution = checked_execution(
        graph, runtime, objective, microbatches, schedule, by_accelerate=device_map is not None
    )
    execution = replace(execution, recomputed=read_recompute(graph, recompute))
    is_assigned = any(it is not None for it in (devices, weights, device_map))
    if device_map is None:
        devices = machine.devices[0].name if devices is None else devices
        pins, on_disk = read_assignment(for_pins(graph, execution), machine, devices, weights, "devices")
    elif devices is None and weights is None:
        pins, on_disk = read_device_map(graph, machine, device_map)
    else:
        raise InputError("A device_map says where ops and weights go. Leave out either it or the others.")
    execution = replace(execution, on_disk=on_disk)
    if execution.rules.takes_flags or llama_cpp is not None:
        site = Site(graph, machine)
        if is_assigned and llama_cpp is not None:
            raise InputError("llama.cpp's flags say where ops and weights go. Leave out them or the devices.")
        layout = assigned_layout(site, *pins) if is_assigned else parse_flags(site, llama_cpp or "")
        execution = replace(execution, llama_cpp=layout.options)
        pins = Pins(site.op_devices(layout), site.homes(layout))
    make = partial(problem_for, graph, machine, execution)
    problem = make(pins)
    placement = _placement(problem, pins)
    problem = with_schedule(problem, placement)
    ops = np.arange(len(graph)) if order is None else _op_indices(graph, order)
    check_order(problem, ops)
    simulator = simulator_for(problem)
    timeline = simulator.timeline(simulator.lower(ops), placement)
    relaxed = make(with_free_homes=True)
    bound_ms = lower_bound_ms(relaxed, fits=timeline.overflow_bytes == 0)
    return Plan(with_expert_cache(record_of(problem, placement, ops, timeline, bound_ms)))


def with_settings_of(earlier: PlanRecord, plan: Plan) -> Plan:
    """`plan` is `earlier`'s placement, simulated again. It keeps the pins, the target and who runs it."""
    record = plan._record
    if earlier.by_accelerate:
        again = replayed(replace(record, by_accelerate=True, expert_cache_bytes=0))
        problem, placement, timeline = again.problem, again.placement, again.timeline
        bound_ms = lower_bound_ms(problem, fits=timeline.overflow_bytes == 0)
        record = record_of(problem, placement, record.order, timeline, bound_ms)
    return Plan(replace(record, pin=kept_pins(earlier, record.machine) or None, target=earlier.target))


def _placement(problem: Problem, pins: Pins) -> Placement:
    unit, pin = np.concatenate([problem.op_unit, problem.weight_unit]), np.concatenate(pins)
    placement = np.full(problem.units, FREE)
    if problem.execution.rules.has_stages:  # the problem has dropped the pins of its views and its loss
        unit, pin = np.nonzero(problem.allowed & (problem.allowed.sum(axis=1, keepdims=True) == 1))
    placement[unit[pin != FREE]] = pin[pin != FREE]
    is_free = placement[problem.op_unit] == FREE
    costs_time = does_work(problem.graph) | bool(problem.graph.ops.time_ms)
    missing = is_free & costs_time & (problem.time_ms.min(axis=1) > 0)
    if missing.any() or is_free.all():
        names = [problem.graph.ops.names[op] for op in np.flatnonzero(missing if missing.any() else is_free)]
        raise InputError(
            f"`devices` gives no device to {some_of(names, 5)}. Add keys for them, or a default such as "
            f"'*': '{problem.machine.devices[0].name}'."
        )
    # What is left does no work, such as a view of an input, and goes with the next op that has a device.
    covered, left = np.flatnonzero(~is_free), np.flatnonzero(is_free)[::-1]
    following = covered[np.minimum(np.searchsorted(covered, left), len(covered) - 1)]
    placement[problem.op_unit[left]] = placement[problem.op_unit[following]]
    return nearest_allowed(problem, placement)


def _op_indices(graph: Graph, order: Iterable[str]) -> Ints:
    if isinstance(order, str) or not isinstance(order, Iterable):
        raise InputError(f"`order` is a list of the ops' names, not {type(order).__name__}.")
    index = {name: op for op, name in enumerate(graph.ops.names)}
    names = [str(name) for name in order]
    for name in names:
        if name not in index:
            raise InputError(
                f"`order` names {name!r}, which is not an op.{did_you_mean(name, list(index)[:5000])}"
            )
    return np.array([index[name] for name in names], np.int64)
