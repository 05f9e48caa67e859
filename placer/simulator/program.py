"""Lowers a problem and an op order to flat arrays of instructions, which are valid for every placement.

Ops of one unit always share a device, so nothing is emitted for the tensors between them. An instruction
that depends on the placement has a *gate*, a condition that the kernel tests. A copy's gate passes if no
earlier user of the tensor is on that device, so that a tensor crosses to each device once. A storage's gate
passes for the last user on the device that holds it, which frees it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from placer.graph.columns import Floats, Ints
from placer.simulator.flows import FETCHED, SENT, SUMMED, Flows
from placer.simulator.jit import compiled, inlined, part
from placer.simulator.problem import Problem

Indices = NDArray[np.int32]  # a large graph has millions of holds, so their columns are narrow

FETCH, RUN, SEND, NEXT_STAGE, END_PHASE = range(5)
OPEN = 0  # the gate that every placement passes
NO_WAIT, PHASE_END = 0, 1  # reserved slots: one stays at zero, and the phase's end waits on the other

STEP = np.dtype(
    [
        ("amount", np.float64),  # RUN: host time; FETCH, SEND: bytes; END_PHASE: repeats
        ("kind", np.uint32),
        ("subject", np.uint32),  # RUN: the op; FETCH, SEND: the flow; NEXT_STAGE: the section
        ("unit", np.uint32),  # RUN: the op's; FETCH, SEND: the source
        ("target", np.uint32),
        ("gate", np.uint32),
        ("slot", np.uint32),  # a register in which transfers leave their arrival time for an op
    ]
)
GATE = np.dtype([("unit", np.uint32), ("home", np.uint32), ("starts_list", np.uint32)])
CHANGE = np.dtype(
    [("size_bytes", np.float64), ("cpu_bytes", np.float64), ("unit", np.uint32), ("gate", np.uint32)]
)


class LoweredOrder(NamedTuple):
    steps: NDArray[np.void]
    gates: NDArray[np.void]  # `OPEN`, then the gates of copies, then those of storages
    changes: NDArray[np.void]  # to memory, in order
    copy_gates: int  # where the gates of storages start
    slots: int
    most_bytes: float  # no placement puts more than this on any device
    change_counts: Ints  # for each of the times that `change_times` can have

    @property
    def change_times(self) -> Ints:
        """Twice each change's position in the order, plus one if it frees."""
        return np.repeat(np.arange(len(self.change_counts)), self.change_counts)


def lower(problem: Problem, order: Ints, *, with_memory: bool = True) -> LoweredOrder:
    ops, flows = problem.graph.ops, problem.flows
    position = np.empty_like(order)
    position[order] = np.arange(len(order))
    phase_end = np.searchsorted(ops.phase, np.arange(len(problem.graph.phases)), side="right") - 1
    holds = _holds(flows, order, position, problem.op_unit, problem.units)
    copy_gates, first_gate, last_gate = _copy_gates(flows, holds)
    steps, slots = _steps(
        flows,
        holds,
        first_gate,
        last_gate,
        order,
        position,
        problem.op_unit,
        problem.issue_ms,
        problem.sections,
        phase_end,
        np.array([phase.repeats for phase in problem.graph.phases], np.float64),
    )
    if not with_memory:
        return LoweredOrder(
            steps, copy_gates, np.empty(0, CHANGE), len(copy_gates), slots, 0.0, order[:0].copy()
        )
    storage_gates, changes, change_counts, most_bytes = _changes(
        flows,
        holds,
        first_gate,
        last_gate,
        len(copy_gates),
        position,
        problem.op_unit,
        ops.workspace_bytes,
        ops.cpu_workspace_bytes,
        problem.resident_bytes,
    )
    gates = np.empty(len(copy_gates) + len(storage_gates), GATE)
    gates[: len(copy_gates)], gates[len(copy_gates) :] = copy_gates, storage_gates
    return LoweredOrder(steps, gates, changes, len(copy_gates), slots, most_bytes, change_counts)


def least_bytes(program: LoweredOrder) -> float:
    """The least that the devices' peaks can add up to in this order: that of one device, with no copies."""
    gate, changes = program.changes["gate"], program.changes
    passes = (gate == OPEN) | ((gate >= program.copy_gates) & (program.gates["starts_list"][gate] == 1))
    smaller = np.where(
        abs(changes["cpu_bytes"]) < abs(changes["size_bytes"]), changes["cpu_bytes"], changes["size_bytes"]
    )
    return float(np.cumsum(smaller[passes]).max(initial=0))


class _Holds(NamedTuple):
    """A *hold* is a flow's use by a unit other than its home. Times are positions in the order."""

    starts: Ints  # flow `i` has the holds from `starts[i]` to `stops[i]`, by first use
    stops: Ints
    unit: Indices
    first: Indices
    last: Indices
    taken: Indices  # when a fetched copy or a partial sum first takes memory
    freed: Indices
    at_end: Indices  # 1 where no op of the unit uses it, and only the phase's end does
    by_last: Indices  # each flow's holds again, the latest first
    born: Ints  # per flow: when it first takes memory
    last_at_home: Ints  # per flow


@compiled
def _holds(flows: Flows, order: Ints, position: Ints, op_unit: Ints, units: int) -> _Holds:
    count = len(flows.way)
    starts = np.zeros(count + 1, np.int64)
    for flow in flows.end_flows:
        starts[flow + 1] += 1
    for flow in range(count):
        starts[flow + 1] += starts[flow] + (flows.kept_at[flow] >= 0)
    uses, use_ends = np.empty((2, starts[count]), np.int32)
    use_stops = starts[:count].copy()
    for at, op in enumerate(order):
        for end in range(flows.end_starts[op], flows.end_starts[op + 1]):
            flow = flows.end_flows[end]
            uses[use_stops[flow]], use_ends[use_stops[flow]] = at, end
            use_stops[flow] += 1

    unit, first, last, taken, freed, at_end, by_last = np.zeros((7, len(uses)), np.int32)
    stops, born, last_at_home = np.zeros((3, count), np.int64)
    hold_of = np.full(units, -1, np.int64)
    for flow in range(count):
        start = stop = starts[flow]
        home_op = flows.home_op[flow]
        born[flow] = position[home_op] if flows.way[flow] == SENT else uses[start]
        last_at_home[flow] = position[home_op] if home_op >= 0 else born[flow]
        if flows.held_until[flow] >= 0:
            last_at_home[flow] = max(last_at_home[flow], position[flows.held_until[flow]])
        for use in range(start, starts[flow + 1]):
            kept = use == use_stops[flow]
            at = flows.kept_until[flow] if kept else uses[use]
            user = flows.kept_at[flow] if kept else op_unit[order[at]]
            if user == flows.home[flow] or flows.way[flow] == SUMMED:
                last_at_home[flow] = max(last_at_home[flow], at)
            if user == flows.home[flow]:
                continue
            if hold_of[user] < start:
                hold_of[user], unit[stop], first[stop], at_end[stop] = stop, user, at, kept
                by_last[stop] = stop
                taken[stop] = at if kept else position[flows.end_since[use_ends[use]]]
                stop += 1
            last[hold_of[user]] = at
            freed[hold_of[user]] = at if kept else max(at, position[flows.end_until[use_ends[use]]])
        stops[flow] = stop
        _sort_latest_first(by_last, start, stop, last)
    return _Holds(starts, stops, unit, first, last, taken, freed, at_end, by_last, born, last_at_home)


@part
def _sort_latest_first(items: Indices, start: int, stop: int, positions: Indices) -> None:
    """Shell sort, since nearly every list has one or two items and a library sort allocates."""
    gap = 1
    while gap < (stop - start) // 3:
        gap = 3 * gap + 1
    while gap:
        for index in range(start + gap, stop):
            item = items[index]
            while index >= start + gap and positions[items[index - gap]] < positions[item]:
                items[index] = items[index - gap]
                index -= gap
            items[index] = item
        gap //= 3


@compiled
def _copy_gates(flows: Flows, holds: _Holds) -> tuple[Any, Indices, Indices]:
    """The gates, and for each hold the gates that say it is the first, and the last, on its device."""
    gates = np.zeros(1 + 2 * len(holds.unit), GATE)
    first_gate, last_gate = np.zeros((2, len(holds.unit)), np.int32)
    count = 1
    for flow in range(len(flows.way)):
        start, stop = holds.starts[flow], holds.stops[flow]
        for hold in range(start, stop):
            _set_gate(gates[count], holds.unit[hold], flows.home[flow], hold == start)
            first_gate[hold] = last_gate[hold] = count
            count += 1
        if stop - start > 1:
            for index in range(start, stop):
                hold = holds.by_last[index]
                _set_gate(gates[count], holds.unit[hold], flows.home[flow], index == start)
                last_gate[hold] = count
                count += 1
    return gates[:count], first_gate, last_gate


@inlined
def _set_gate(gate: Any, unit: int, home: int, starts_list: bool) -> None:
    gate.unit, gate.home, gate.starts_list = unit, home, starts_list


@compiled
def _steps(
    flows: Flows,
    holds: _Holds,
    first_gate: Indices,
    last_gate: Indices,
    order: Ints,
    position: Ints,
    op_unit: Ints,
    issue_ms: Floats,
    sections: Ints,
    phase_end: Ints,
    repeats: Floats,
) -> tuple[Any, int]:
    """The steps, and the number of slots. Each op has its fetches, its run, then its sends."""
    ops = len(order)
    steps = np.zeros(len(holds.unit) + 2 * ops + len(phase_end), STEP)
    when, waiter = np.full((2, len(steps)), -1, np.int32)
    count = 0
    for flow in range(len(flows.way)):
        home_op, way = flows.home_op[flow], flows.way[flow]
        for hold in range(holds.starts[flow], holds.stops[flow]):
            step = steps[count]
            step.kind, step.subject, step.amount = SEND, flow, flows.size_bytes[flow]
            if way == SUMMED:
                step.unit, step.target, step.gate = holds.unit[hold], flows.home[flow], last_gate[hold]
                at, waiter[count] = holds.last[hold], position[home_op] if home_op >= 0 else -1
            else:
                step.unit, step.target, step.gate = flows.home[flow], holds.unit[hold], first_gate[hold]
                at, waiter[count] = holds.born[flow], -1 if holds.at_end[hold] else holds.first[hold]
                if way == FETCHED:
                    step.kind, at = FETCH, holds.first[hold]
            when[count] = 4 * at + step.kind
            count += 1
    for at, op in enumerate(order):
        step = steps[count]
        step.kind, step.subject, step.unit, step.amount = RUN, op, op_unit[op], issue_ms[op]
        when[count], waiter[count] = 4 * at + RUN, at
        count += 1
    for phase, at in enumerate(phase_end):
        steps[count].kind, steps[count].amount = END_PHASE, repeats[phase]
        when[count] = 4 * max(at, 0) + NEXT_STAGE
        count += at >= 0
    for at in range(ops - 1):
        if sections[order[at]] != sections[order[at + 1]]:
            steps[count].kind, steps[count].subject = NEXT_STAGE, sections[order[at + 1]]
            when[count] = 4 * at + NEXT_STAGE
            count += 1

    sequence = _stable_sequence(when[:count], 4 * ops)
    ordered = np.empty(count, STEP)
    slot_of, spare = np.full((2, ops), NO_WAIT, np.int64)
    slots, spares = PHASE_END + 1, 0
    for index, source in enumerate(sequence):
        ordered[index] = steps[source]
        step, at = ordered[index], waiter[source]
        if at < 0:
            step.slot = PHASE_END
            continue
        if step.kind != RUN and slot_of[at] == NO_WAIT:
            if spares:
                spares -= 1
                slot_of[at] = spare[spares]
            else:
                slot_of[at] = slots
                slots += 1
        step.slot = slot_of[at]
        if step.kind == RUN and step.slot != NO_WAIT:
            spare[spares] = step.slot
            spares += 1
    return ordered, slots


@compiled
def _stable_sequence(keys: Indices, limit: int) -> Indices:
    """A stable argsort of keys below `limit`, by counting."""
    starts = np.zeros(limit + 1, np.int64)
    for key in keys:
        starts[key + 1] += 1
    for key in range(limit):
        starts[key + 1] += starts[key]
    sequence = np.empty(len(keys), np.int32)
    for index, key in enumerate(keys):
        sequence[starts[key]] = index
        starts[key] += 1
    return sequence


@compiled
def _changes(
    flows: Flows,
    holds: _Holds,
    first_gate: Indices,
    last_gate: Indices,
    copy_gates: int,
    position: Ints,
    op_unit: Ints,
    workspace_bytes: Ints,
    cpu_workspace_bytes: Ints,
    resident_bytes: Floats,
) -> tuple[Any, Any, Ints, float]:
    """The storages' gates, the allocations and frees with their counts, and a ceiling on any peak."""
    ops, count = len(position), len(flows.way)
    changes = np.empty(len(resident_bytes) + 2 * ops + 2 * count + 3 * len(holds.unit), CHANGE)
    when = np.empty(len(changes), np.int32)
    ceiling = np.zeros(ops + 1)
    made = 0

    def change(at: int, sign: int, size_bytes: float, cpu_bytes: float, unit: int, gate: int) -> None:
        nonlocal made
        if size_bytes or cpu_bytes:
            entry = changes[made]
            entry.size_bytes, entry.cpu_bytes = sign * size_bytes, sign * cpu_bytes
            entry.unit, entry.gate = unit, gate
            when[made] = 2 * at + (sign < 0)
            made += 1

    def raise_ceiling(first: int, last: int, size_bytes: float) -> None:
        ceiling[first] += size_bytes
        ceiling[last + 1] -= size_bytes

    for unit, held_bytes in enumerate(resident_bytes):
        change(0, 1, held_bytes, held_bytes, unit, OPEN)
    for op, at in enumerate(position):
        size, on_cpu = float(workspace_bytes[op]), float(cpu_workspace_bytes[op])
        change(at, 1, size, on_cpu, op_unit[op], OPEN)
        change(at, -1, size, on_cpu, op_unit[op], OPEN)
        raise_ceiling(at, at, max(size, on_cpu))

    # A storage outlives every use of itself and of its views on the device that holds it.
    last_at_home = holds.last_at_home.copy()
    user_starts = np.zeros(count + 1, np.int64)
    for flow in range(count):
        size, on_cpu, storage = flows.held_bytes[flow], flows.cpu_bytes[flow], flows.storage[flow]
        start, stop = holds.starts[flow], holds.stops[flow]
        for hold in range(start, stop):
            arrives = holds.born[flow] if flows.way[flow] == SENT else holds.taken[hold]
            change(arrives, 1, size, on_cpu, holds.unit[hold], first_gate[hold])
            change(holds.freed[hold], -1, size, on_cpu, holds.unit[hold], last_gate[hold])
        if storage >= 0:
            last_at_home[storage] = max(last_at_home[storage], holds.last_at_home[flow])
            user_starts[storage + 1] += stop - start
        if storage != flow and flows.way[flow] == SENT and stop > start:
            raise_ceiling(holds.born[flow], holds.freed[holds.by_last[start]], max(size, on_cpu))
    for flow in range(count):
        user_starts[flow + 1] += user_starts[flow]
    users = np.empty(user_starts[count], np.int32)
    user_stops = user_starts[:count].copy()
    for flow in range(count):
        storage = flows.storage[flow]
        for hold in range(holds.starts[flow], holds.stops[flow]):
            if storage >= 0 and holds.last[hold] > last_at_home[storage]:
                users[user_stops[storage]] = hold
                user_stops[storage] += 1

    gates = np.zeros(len(users) + count, GATE)
    gated = 0
    for flow in range(count):
        if flows.storage[flow] != flow:
            continue
        size, on_cpu, home = flows.held_bytes[flow], flows.cpu_bytes[flow], flows.home[flow]
        start, stop = user_starts[flow], user_stops[flow]
        _sort_latest_first(users, start, stop, holds.last)
        change(holds.born[flow], 1, size, on_cpu, home, OPEN)
        for index in range(start, stop):
            _set_gate(gates[gated], holds.unit[users[index]], home, index == start)
            change(holds.last[users[index]], -1, size, on_cpu, home, copy_gates + gated)
            gated += 1
        change(last_at_home[flow], -1, size, on_cpu, home, copy_gates + gated if stop > start else OPEN)
        if stop > start:
            _set_gate(gates[gated], home, home, False)
            gated += 1
        last = holds.last[users[start]] if stop > start else last_at_home[flow]
        if holds.stops[flow] > holds.starts[flow]:
            last = max(last, holds.freed[holds.by_last[holds.starts[flow]]])
        raise_ceiling(holds.born[flow], last, max(size, on_cpu))

    level = most = 0.0
    for rise in ceiling:
        level += rise
        most = max(most, level)
    ordered, counts = np.empty(made, CHANGE), np.zeros(2 * ops, np.int64)
    for index, source in enumerate(_stable_sequence(when[:made], 2 * ops)):
        ordered[index] = changes[source]
        counts[when[source]] += 1
    return gates[:gated], ordered, counts, most + resident_bytes.sum()
