"""What `place` and `simulate` share: the checks of their arguments, and the record of their result."""

from numbers import Integral

import numpy as np

from placer.cost.memory import Margin, with_margin
from placer.errors import InputError
from placer.files import PathLike
from placer.graph.columns import Ints
from placer.graph.components import diffusion_facts
from placer.graph.graph import Graph
from placer.graph.resident import resident_bytes
from placer.machine.detect import with_model_freed
from placer.machine.machine import Machine
from placer.simulator.execution import Execution, runtime_for
from placer.simulator.generation import prompt_ms
from placer.simulator.problem import Placement, Problem
from placer.simulator.record import PlanRecord
from placer.simulator.simulator import Timeline


def checked_inputs(
    graph: Graph, machine: Machine | PathLike | None, margin: Margin = None
) -> tuple[Graph, Machine]:
    if not isinstance(graph, Graph):
        raise InputError(
            f"Expected a Graph, not {type(graph).__name__}. Make one with placer.from_onnx, from_torch, "
            "from_networkx or Graph.load."
        )
    machine = Machine.detect() if machine is None else Machine.load(machine)
    return graph, with_margin(with_model_freed(machine, resident_bytes(graph)), graph, margin)


def checked_execution(
    graph: Graph,
    runtime: str | None,
    objective: str,
    microbatches: int,
    schedule: str | None,
    *,
    by_accelerate: bool,
    target: str | None = None,
) -> Execution:
    """How the step is to be run. Refuses a way that could not run this graph."""
    runtime, by_accelerate = runtime_for(graph, runtime, target), by_accelerate or target == "device-map"
    execution = Execution(runtime, objective, microbatches, by_accelerate, schedule)
    is_plain = (runtime, objective) == ("eager", "latency") and not (target or by_accelerate)
    if not is_plain and diffusion_facts(graph) is not None:
        raise InputError(
            f"{graph.name} is a diffusers pipeline, which runs only with the runtime 'eager', "
            "the objective 'latency', and no target or device map. Leave those out."
        )
    return execution


def check_seed(seed: int) -> None:
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"The seed is a whole number from 0 up, not {seed!r}.")


def record_of(
    problem: Problem, placement: Placement, order: Ints, timeline: Timeline, lower_bound_ms: float
) -> PlanRecord:
    graph, flows = problem.graph, problem.flows
    op_devices = placement[problem.op_unit].astype(np.int64)
    op_ms = problem.time_ms[np.arange(len(graph)), op_devices] * graph.op_repeats
    sent = timeline.transfers.flow
    repeats = np.array([phase.repeats for phase in graph.phases])[flows.phase[sent]]
    peaks = zip(timeline.peak_bytes.tolist(), problem.machine.devices, strict=True)
    return PlanRecord(
        graph=problem.given_graph,
        machine=problem.machine,
        **vars(problem.execution),
        op_devices=op_devices,
        weight_devices=placement[problem.weight_unit].astype(np.int64),
        order=order,
        step_ms=timeline.step_ms,
        lower_bound_ms=_within_rounding(lower_bound_ms, timeline.step_ms),
        peak_bytes=tuple(round(peak) + device.reserved_bytes for peak, device in peaks),
        load_ms=tuple(np.bincount(op_devices, op_ms, problem.devices).tolist()),
        transfers=int(np.ceil(repeats.sum().round(6))),
        transfer_bytes=int(repeats @ flows.size_bytes[sent]),
        ttft_ms=prompt_ms(problem, timeline),
    )


def _within_rounding(lower_bound_ms: float, step_ms: float) -> float:
    """A tight bound sums the step's times in another order, so its last digits can differ."""
    return step_ms if abs(lower_bound_ms - step_ms) <= 1e-9 * step_ms else lower_bound_ms
