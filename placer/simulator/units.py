"""Units: the sets of ops and weights that share a device, and the devices that each may have.

The *members* are the ops and then the weights. `pinned` has each one's device, and is negative if it is free.
"""

import numpy as np

from placer.errors import InputError
from placer.graph.columns import Bools, Floats, Ints, Stage
from placer.graph.graph import Graph
from placer.graph.sets import connected_sets
from placer.machine.machine import Machine
from placer.simulator.flows import first_of


def units_of(graph: Graph, pinned: Ints, with_free_homes: bool, tied: Ints | None) -> tuple[Ints, Ints]:
    """Each op's unit, and each weight's. Members with equal labels in `tied` share one, unless negative."""
    labels = np.concatenate([graph.ops.colocation, graph.weights.colocation])
    _, sets = np.unique(labels, return_inverse=True)
    if tied is not None:
        members = np.flatnonzero(tied >= 0)
        _, first, label = np.unique(tied[members], return_index=True, return_inverse=True)
        pairs = zip(sets[members].tolist(), sets[members[first][label]].tolist(), strict=True)
        sets = connected_sets(sets.max() + 1, pairs)[sets]
    op_set, weight_set = sets[: len(graph)], sets[len(graph) :]
    placed = np.full(sets.max() + 1, with_free_homes)
    placed[sets[pinned >= 0]] = True
    # A weight already tied to a forward op that reads something stays so. Others follow their first reader.
    placed[op_set[(graph.ops.stage == Stage.FORWARD) & (np.diff(graph.ops.reads.starts) > 0)]] = True
    first_reader = first_of(graph.readers)[graph.weights.tensor]
    has_ops = np.isin(weight_set, op_set)
    follows = ~placed[weight_set] & ((first_reader >= 0) | ~has_ops)
    first_reader = np.maximum(first_reader, 0)  # a weight that nothing reads goes with the first op
    ties = zip(weight_set[follows].tolist(), op_set[first_reader[follows]].tolist(), strict=True)
    units = connected_sets(len(placed), ties)
    return units[op_set], units[weight_set]


def allowed_devices(
    graph: Graph,
    machine: Machine,
    time_ms: Floats,
    op_unit: Ints,
    weight_unit: Ints,
    pinned: Ints,
    in_target: Bools | None,
) -> Bools:
    """Where each unit may go. A unit that may go nowhere is an error that names its members."""
    unit = np.concatenate([op_unit, weight_unit])
    pin = pinned[:, None]
    runs = np.concatenate([np.isfinite(time_ms), np.ones((len(weight_unit), len(machine.devices)), bool)])
    member_allowed = runs & ((pin < 0) | (pin == np.arange(len(machine.devices))))
    if in_target is not None:
        member_allowed &= in_target
    allowed = np.ones((unit.max() + 1, len(machine.devices)), bool)
    np.logical_and.at(allowed, unit, member_allowed)
    stuck = np.flatnonzero(~allowed.any(axis=1))
    if len(stuck) == 0:
        return allowed

    members = np.flatnonzero(unit == stuck[0])
    names = [*graph.ops.names, *(tied[0] for tied in graph.weights.names)]
    for member in members[~member_allowed[members].any(axis=1)]:
        device = machine.devices[pin[member, 0]]
        if in_target is not None and not in_target[member, pin[member, 0]]:
            raise InputError(
                f"The target's format cannot put {names[member]!r} on {device.name}. Pin it elsewhere, or "
                "leave the target out."
            )
        raise InputError(
            f"{names[member]!r} is put on {device.name}, but has no time for a {device.kind!r}. "
            "Put it on another device, or give it a time for that kind."
        )
    _, distinct = np.unique(member_allowed[members], axis=0, return_index=True)
    limits = [
        f"{names[member]!r} must be on "
        + " or ".join(machine.devices[device].name for device in np.flatnonzero(member_allowed[member]))
        for member in members[np.sort(distinct)]
        if not member_allowed[member].all()
    ]
    raise InputError(
        f"{' and '.join(limits)}, but they have to share a device (a view or in-place op stays with its "
        "storage, a backward op with its forward op, and `colocate` and a target's limits hold). "
        "Give them one device."
    )
