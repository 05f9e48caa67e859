"""A graph and a machine as the arrays that the simulator and the methods work on."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from placer.cost.kernel_choice import for_machine
from placer.cost.llama_cpp import copied_bytes, llama_cpp_costs
from placer.cost.memory import allocated_bytes
from placer.cost.onnx_session import in_session
from placer.cost.roofline import op_costs
from placer.errors import InputError
from placer.graph.columns import Bools, Floats, Ints, Role, Stage
from placer.graph.folding import unfolded
from placer.graph.graph import Graph
from placer.graph.onloads import USUAL_DEPTH, prefetch_depth
from placer.machine.machine import Machine
from placer.simulator.accumulation import accumulating, summing_ms
from placer.simulator.checkpointing import with_checkpoints
from placer.simulator.disk import DiskUse, disk_use, reading_cpu
from placer.simulator.execution import Execution, default_runtime
from placer.simulator.flows import SUMMED, Flows, make_flows, tensor_homes
from placer.simulator.host_memory import link_tables, pinned_flows, prefetched_flows
from placer.simulator.llama_options import Options
from placer.simulator.onloading import with_onloads
from placer.simulator.record import PlanRecord
from placer.simulator.routing import Routing, make_routing
from placer.simulator.segments import in_segments
from placer.simulator.units import allowed_devices, units_of

Placement = NDArray[np.uint8]
"""A device's index for each unit: (units,), or (placements, units) for a batch."""

FREE = -1


class Pins(NamedTuple):
    """The device that each op and each weight must have, or `FREE`."""

    ops: Ints
    weights: Ints


class Constraints(NamedTuple):
    """What an export target requires of a placement. The *members* are the ops and then the weights."""

    ties: Ints | None = None  # (members,): equal labels share a device, unless they are negative
    allowed: Bools | None = None  # (members, devices)
    stage_edges: Ints | None = None  # (2, pairs) of ops: the devices must form no cycle along these


class Edges(NamedTuple):
    """Op `source` comes before op `target`, and hands it `size_bytes`."""

    source: Ints
    target: Ints
    size_bytes: Floats
    has_tensor: Bools  # false where the edge only fixes the order of issue
    is_prefetched: Bools  # the copy may start before its source op, which only takes a view of a weight


@dataclass(frozen=True, eq=False)
class Problem:
    """What a method decides: a device for each *unit*, a set of ops and weights that stay together."""

    graph: Graph  # as this machine runs it, with a phase for the micro-batches if there are several
    given_graph: Graph  # as it was imported, and as the plan keeps it
    machine: Machine
    execution: Execution
    op_unit: Ints  # (ops,)
    weight_unit: Ints  # (weights,)
    allowed: Bools  # (units, devices)
    time_ms: Floats  # (ops, devices), infinite where the op's unit is not allowed
    issue_ms: Floats  # (ops,) of host time, when on an accelerator
    latency_ms: Floats  # (devices, devices)
    ms_per_byte: Floats  # (devices, devices), for any tensor but a pinned weight
    pinned_share: Floats  # (devices, devices): the part of that time that a pinned weight takes
    capacity_bytes: Floats  # (devices,), after what each device reserves, and its margin
    resident_bytes: Floats  # (units,) held all step: weights, optimizer state, inputs, accumulated gradients
    flows: Flows
    is_pinned: Bools  # (flows,)
    is_prefetched: Bools  # (flows,), when it goes from a CPU to an accelerator
    routing: Routing
    stage_edges: Ints | None = None  # as in `Constraints`
    prefetch_depth: int = USUAL_DEPTH  # how many streamed weights a copy may run ahead by
    disk: DiskUse | None = None  # its waits are part of `time_ms`, and its buffers of `resident_bytes`

    @property
    def units(self) -> int:
        return len(self.allowed)

    @property
    def devices(self) -> int:
        return len(self.machine.devices)

    @property
    def runtime(self) -> str:
        return self.execution.runtime

    @property
    def objective(self) -> str:
        return self.execution.objective

    @property
    def order_is_free(self) -> bool:
        return self.execution.order_is_free

    @property
    def has_choices(self) -> bool:
        return self.order_is_free or bool(self.allowed.sum(axis=1).max() > 1)

    @cached_property
    def unit_stage_edges(self) -> Ints:
        """(2, pairs): the distinct stage edges between different units."""
        return self.between_units(
            np.zeros((2, 0), np.int64) if self.stage_edges is None else self.stage_edges
        )

    @property
    def pinned_ms_per_byte(self) -> Floats:
        """(devices, devices): no tensor crosses faster."""
        return self.ms_per_byte * self.pinned_share

    def have_same_links(self, one: int, other: int) -> bool:
        """Whether swapping two devices would leave the tables of links unchanged."""
        swapped = np.arange(self.devices)
        swapped[[one, other]] = other, one
        tables = self.latency_ms, self.ms_per_byte, self.pinned_share
        return all(np.array_equal(it, it[np.ix_(swapped, swapped)]) for it in tables)

    def placement_of(self, op_devices: np.ndarray, weight_devices: np.ndarray) -> Placement:
        """Each unit's device. Where its members disagree, an op's counts."""
        placement = np.zeros(self.units, np.uint8)
        placement[self.weight_unit], placement[self.op_unit] = weight_devices, op_devices
        return placement

    def between_units(self, op_pairs: Ints) -> Ints:
        """(2, pairs) of ops as distinct pairs of different units."""
        one, other = self.op_unit[op_pairs]
        return np.array(np.divmod(np.unique((one * self.units + other)[one != other]), self.units))

    @cached_property
    def is_cpu(self) -> Bools:
        return np.array([device.is_cpu for device in self.machine.devices])

    @cached_property
    def units_without_ops(self) -> Ints:
        """Units that hold only weights. They have no time, so only `allowed` shows where they may go."""
        return np.flatnonzero(np.bincount(self.op_unit, minlength=self.units) == 0)

    @cached_property
    def gradient_bytes(self) -> Floats:
        """(units,): the gradients that pile up in a backward pass, on top of `resident_bytes`."""
        size_bytes = weight_gradient_bytes(self.graph)
        size_bytes *= np.isin(self.graph.weights.gradient, self.flows.tensor[self.flows.kept_at >= 0])
        return np.bincount(self.weight_unit, size_bytes, self.units).astype(np.float64)

    @cached_property
    def sections(self) -> Ints:
        """A number for each op that rises with its phase and pass. Every order is sorted by it."""
        return self.graph.ops.phase * len(Stage) + self.graph.ops.stage

    @cached_property
    def unit_time_ms(self) -> Floats:
        """(units, devices): one step's time in each unit's ops, infinite where it is not allowed."""
        total = np.zeros(self.allowed.shape)
        np.add.at(total, self.op_unit, self.time_ms * self.graph.op_repeats[:, None])
        return np.where(self.allowed, total, np.inf)

    @property
    def finite_unit_time_ms(self) -> Floats:
        """`unit_time_ms`, where a unit that is barred from a device counts at its best time."""
        return np.where(self.allowed, self.unit_time_ms, self.unit_time_ms.min(axis=1, keepdims=True))

    @cached_property
    def edges(self) -> Edges:
        """Every dependency between ops, sorted by target."""
        flows, after = self.flows, self.graph.ops.after
        between_ops = flows.home_op[flows.end_flows] >= 0
        end_op, flow = flows.end_ops[between_ops], flows.end_flows[between_ops]
        summed = flows.way[flow] == SUMMED
        source = np.concatenate([np.where(summed, end_op, flows.home_op[flow]), after.values])
        target = np.concatenate([np.where(summed, flows.home_op[flow], end_op), after.rows])
        size_bytes = np.concatenate([flows.size_bytes[flow], np.zeros(len(after.values))])
        by_target = np.argsort(target, kind="stable")
        is_early = np.append(self.is_prefetched[flow], np.zeros(len(after.values), np.bool_))
        return Edges(
            source[by_target],
            target[by_target],
            size_bytes[by_target],
            by_target < len(flow),
            is_early[by_target],
        )


def make_problem(
    graph: Graph,
    machine: Machine,
    runtime: str | None = None,
    objective: str = "latency",
    pins: Pins | None = None,
    *,
    microbatches: int = 1,
    by_accelerate: bool = False,
    with_free_homes: bool = False,
    constraints: Constraints | None = None,
) -> Problem:
    """`problem_for`, with the execution given by its fields."""
    runtime = default_runtime(graph) if runtime is None else runtime
    execution = Execution(runtime, objective, microbatches, by_accelerate)
    return problem_for(
        graph, machine, execution, pins, with_free_homes=with_free_homes, constraints=constraints
    )


def problem_for(
    graph: Graph,
    machine: Machine,
    execution: Execution,
    pins: Pins | None = None,
    *,
    with_free_homes: bool = False,
    constraints: Constraints | None = None,
    placed: Pins | None = None,
) -> Problem:
    """An unpinned weight joins its first reader's unit. With `with_free_homes` it is a unit of its own.

    Ops that the runtime would fuse share a unit, unless the pins or an existing plan, `placed`, part them.
    """
    rules, microbatches = execution.rules, execution.microbatches
    given_graph, graph = graph, for_machine(graph, machine)
    if pins is None:
        pins = Pins(np.full(len(graph), FREE), np.full(len(graph.weights.tensor), FREE))
    if rules.optimises_onnx:
        graph, costs = in_session(graph, machine, np.concatenate(placed or pins))
    elif rules.takes_flags:  # a weight's home is not that of its first reader, which may get a copy
        costs, with_free_homes = llama_cpp_costs(graph, machine, execution.llama_cpp or Options()), True
    else:
        costs = op_costs(graph, machine)
    time_ms = summing_ms(graph, machine, microbatches, in_pass=rules.has_stages)
    if rules.has_stages:
        graph, op_pins = in_segments(graph, execution, pins.ops)
        pins = pins._replace(ops=op_pins)
    graph, costs = with_checkpoints(graph, costs, execution)
    time_ms += costs.time_ms
    graph = accumulating(graph, execution)
    on_disk, buffer_bytes = np.zeros(len(graph.weights.tensor), bool), np.zeros_like(graph.weights.tensor)
    if disk := disk_use(graph, machine, execution, time_ms):
        on_disk, time_ms = disk.is_on_disk, time_ms + disk.wait_ms
        pins = pins._replace(weights=np.where(on_disk, reading_cpu(machine), pins.weights))
        buffer_bytes[on_disk.argmax()] = disk.buffer_bytes + execution.expert_cache_bytes
    constraints = constraints or Constraints()
    pinned = np.concatenate(pins)
    op_unit, weight_unit = units_of(graph, pinned, with_free_homes, constraints.ties)
    allowed = allowed_devices(graph, machine, time_ms, op_unit, weight_unit, pinned, constraints.allowed)
    homes = tensor_homes(graph, op_unit, weight_unit)
    flows = with_onloads(make_flows(graph, homes, execution), graph, op_unit)
    if rules.takes_flags:
        options = execution.llama_cpp or Options()
        flows = flows._replace(size_bytes=copied_bytes(graph, options, flows.tensor, flows.phase))
    is_pinned = pinned_flows(graph, flows, rules, on_disk)
    links = link_tables(machine, rules, has_pinned=bool(is_pinned.any()))
    sum_bytes = allocated_bytes(graph, weight_gradient_bytes(graph)) * (microbatches > 1)
    resident = np.isin(graph.tensors.role, [Role.INPUT, Role.WEIGHT]) & (homes >= 0)
    resident[graph.weights.tensor[on_disk]] = False
    return Problem(
        graph=graph,
        given_graph=given_graph,
        machine=machine,
        execution=execution,
        op_unit=op_unit,
        weight_unit=weight_unit,
        allowed=allowed,
        time_ms=np.where(allowed[op_unit], time_ms, np.inf),
        issue_ms=costs.issues * rules.issue_ms,
        latency_ms=links.latency_ms,
        ms_per_byte=links.ms_per_byte,
        pinned_share=links.pinned_share,
        capacity_bytes=np.array([device.usable_bytes for device in machine.devices], float),
        resident_bytes=np.bincount(
            np.concatenate([homes[resident], weight_unit]),
            np.concatenate(
                [
                    allocated_bytes(graph, graph.tensors.size_bytes[resident]),
                    graph.weights.state_bytes + sum_bytes + buffer_bytes,
                ]
            ),
            len(allowed),
        ).astype(np.float64),
        flows=flows,
        is_pinned=is_pinned,
        is_prefetched=prefetched_flows(graph, flows, rules, is_pinned),
        routing=make_routing(graph, machine, rules, op_unit, weight_unit),
        stage_edges=None if constraints.stage_edges is None else unfolded(graph, constraints.stage_edges),
        prefetch_depth=prefetch_depth(graph),
        disk=disk,
    )


def problem_of(record: PlanRecord, pins: Pins | None = None, *, with_free_homes: bool = False) -> Problem:
    """The problem of a plan's graph, machine and execution."""
    return problem_for(
        record.graph,
        record.machine,
        record.execution,
        pins,
        with_free_homes=with_free_homes,
        placed=pins or Pins(record.op_devices, record.weight_devices),
    )


def weight_gradient_bytes(graph: Graph) -> Ints:
    """(weights,), with 0 for one that is not trained."""
    gradient = graph.weights.gradient
    return np.where(gradient >= 0, graph.tensors.size_bytes[gradient], 0)


def typical_link(problem: Problem) -> tuple[float, float]:
    """The median latency in ms, and ms per byte."""
    links = ~np.eye(problem.devices, dtype=bool) | (problem.devices == 1)
    return float(np.median(problem.latency_ms[links])), float(np.median(problem.ms_per_byte[links]))


def check_order(problem: Problem, order: NDArray[np.generic]) -> None:
    """Refuse an order of op indices that the runtime could not issue."""
    names = problem.graph.ops.names
    if order.dtype.kind not in "iu" or not np.array_equal(np.sort(order, axis=None), np.arange(len(names))):
        raise InputError(
            f"An order lists each of the {len(names):,} ops once. Check for missing and repeated ops."
        )
    ops = order.astype(np.int64)
    if ops.ndim != 1:
        raise InputError(f"An order is a flat list of ops, not an array of the shape {ops.shape}.")
    if problem.execution.rules.keeps_program_order and (np.diff(ops) < 0).any():
        raise InputError(
            f"The {problem.runtime} runtime issues ops in the program's own order. Leave the order out, or "
            "use the runtime 'scheduled'."
        )
    position, edges = np.argsort(ops), problem.edges
    for edge in np.flatnonzero(position[edges.source] > position[edges.target]):
        source, target = names[edges.source[edge]], names[edges.target[edge]]
        raise InputError(f"The order puts {target!r} before {source!r}, which it depends on. Swap them.")
    for at in np.flatnonzero(np.diff(problem.sections[ops]) < 0):
        raise InputError(
            f"The order puts {names[ops[at]]!r} before {names[ops[at + 1]]!r}. List the phases in turn, and "
            "in each the forward ops, then the backward ops, then the updates."
        )
