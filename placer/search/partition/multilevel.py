"""Multilevel partitioning with a load constraint for each slot of time (after Karypis and Kumar, 1998).

Nodes are paired, level by level, and devices are then chosen from the coarsest level to the finest. Both
steps minimise one energy: the costs of the cut edges, plus each device's squared overload in each slot.
A move touches only its own edges and slots, so it costs the same on a graph of any size.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from placer.graph.columns import Floats, Ints
from placer.search.partition.config import PARTITION
from placer.simulator.jit import compiled, inlined
from placer.simulator.rng import RngState, new_rng_state, uniform

UNASSIGNED = -1


class Level(NamedTuple):
    """A node is a unit, or a group of them."""

    cuts: csr_array  # (nodes, nodes), symmetric: the cost of parting the two
    loads: csr_array  # (nodes, slots): the share of each slot that it would fill on its fastest device
    work: Floats  # (nodes,): the sum of those
    device_work: Floats  # (nodes, devices): the same sum on each device
    held_bytes: Floats  # (nodes,)


class Sparse(NamedTuple):
    """A `csr_array`, for compiled code."""

    starts: Ints
    columns: Ints
    values: Floats


class Overload(NamedTuple):
    free_share: float  # of a slot
    weight: float


def partition(finest: Level, devices: Ints, room_bytes: Floats, rng: np.random.Generator) -> Ints:
    """Each node's device. Only nodes that share one of the given `devices`, or have none, are paired."""
    overload = Overload(PARTITION.free_share, PARTITION.overlap_weight * PARTITION.slot)
    slots, speeds = finest.loads.shape[1], finest.work.sum() / finest.device_work.sum(axis=0)
    levels, groups = [finest], []
    while True:
        level = levels[-1]
        partner, gain = _best_partners(_sparse(level.cuts), _sparse(level.loads), slots, devices, overload)
        group, count = _paired(partner, np.argsort(-gain))
        if count > (1 - PARTITION.least_shrinking) * len(group):
            break
        coarse = np.empty(count, np.int64)
        coarse[group], devices = devices, coarse
        levels.append(_merged(level, group, count))
        groups.append(group)
    devices = devices.copy()
    while True:
        level = levels.pop()
        _assign(
            _sparse(level.cuts),
            _sparse(level.loads),
            level.device_work / np.maximum(level.work, 1e-300)[:, None],
            level.held_bytes,
            np.argsort(-level.work, kind="stable"),
            speeds,
            room_bytes.copy(),
            np.zeros((slots, len(speeds))),
            overload,
            np.linspace(PARTITION.temperature, 0, PARTITION.passes),
            devices,
            new_rng_state(rng),
        )
        if not groups:
            return devices
        devices = devices[groups.pop()]


def _sparse(matrix: csr_array) -> Sparse:
    return Sparse(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), matrix.data)


def _merged(level: Level, group: Ints, count: int) -> Level:
    members = csr_array((np.ones(len(group)), (group, np.arange(len(group)))), (count, len(group)))
    cuts, *sums = (members @ it for it in level)
    return Level(cuts @ members.T, *sums)


@inlined
def _added(overload: Overload, load: float, more: float) -> float:
    """What `more` load adds to the energy of a slot."""
    before, after = max(load - overload.free_share, 0.0), max(load + more - overload.free_share, 0.0)
    return overload.weight * (after * after - before * before) / 2


@compiled
def _best_partners(
    cuts: Sparse, loads: Sparse, slots: int, devices: Ints, overload: Overload
) -> tuple[Ints, Floats]:
    """For each node, the neighbour with which sharing a device would save most, or itself. And the saving."""
    partner, gain, own = np.arange(len(devices)), np.zeros(len(devices)), np.zeros(slots)
    for node in range(len(devices)):
        for entry in range(loads.starts[node], loads.starts[node + 1]):
            own[loads.columns[entry]] = loads.values[entry]
        for edge in range(cuts.starts[node], cuts.starts[node + 1]):
            other, saving = cuts.columns[edge], cuts.values[edge]
            if other == node or devices[other] != devices[node] or saving <= gain[node]:
                continue
            for entry in range(loads.starts[other], loads.starts[other + 1]):
                load = loads.values[entry]
                saving -= _added(overload, own[loads.columns[entry]], load) - _added(overload, 0.0, load)
            if saving > gain[node]:
                partner[node], gain[node] = other, saving
        for entry in range(loads.starts[node], loads.starts[node + 1]):
            own[loads.columns[entry]] = 0.0
    return partner, gain


@compiled
def _paired(partner: Ints, sequence: Ints) -> tuple[Ints, int]:
    """Each node's group, and the count. A node whose partner is taken waits for the next level."""
    mate = np.arange(len(partner))
    for node in sequence:
        other = partner[node]
        if mate[node] == node and mate[other] == other:
            mate[node], mate[other] = other, node
    group, count = np.empty_like(mate), 0
    for node in range(len(mate)):
        group[node] = count if mate[node] >= node else group[mate[node]]
        count += mate[node] >= node
    return group, count


@compiled
def _assign(
    cuts: Sparse,
    loads: Sparse,
    slowness: Floats,
    held_bytes: Floats,
    sequence: Ints,
    speeds: Floats,
    room_bytes: Floats,
    filled: Floats,
    overload: Overload,
    temperatures: Floats,
    devices: Ints,
    rng_state: RngState,
) -> None:
    """Give each node in turn the device of least energy, with noise, once at each temperature."""
    energies = np.empty(len(speeds))
    for node in sequence:
        _fill(loads, slowness, held_bytes, node, devices[node], 1.0, filled, room_bytes)
    for temperature in temperatures:
        for node in sequence:
            _fill(loads, slowness, held_bytes, node, devices[node], -1.0, filled, room_bytes)
            for device in range(len(speeds)):
                energies[device] = temperature * np.log(uniform(rng_state)) if temperature else 0.0
            for entry in range(loads.starts[node], loads.starts[node + 1]):
                for device in range(len(speeds)):
                    load = loads.values[entry] * slowness[node, device]
                    energies[device] += speeds[device] * _added(
                        overload, filled[loads.columns[entry], device], load
                    )
            for edge in range(cuts.starts[node], cuts.starts[node + 1]):
                other = cuts.columns[edge]
                if other != node and devices[other] != UNASSIGNED:
                    energies[devices[other]] -= cuts.values[edge]
            best, chosen = (np.inf, np.inf), 0
            for device in range(len(speeds)):
                cost = max(held_bytes[node] - max(room_bytes[device], 0.0), 0.0), energies[device]
                if cost < best:
                    best, chosen = cost, device
            devices[node] = chosen
            _fill(loads, slowness, held_bytes, node, chosen, 1.0, filled, room_bytes)


@inlined
def _fill(
    loads: Sparse,
    slowness: Floats,
    held_bytes: Floats,
    node: int,
    device: int,
    sign: float,
    filled: Floats,
    room_bytes: Floats,
) -> None:
    if device != UNASSIGNED:
        room_bytes[device] -= sign * held_bytes[node]
        for entry in range(loads.starts[node], loads.starts[node + 1]):
            filled[loads.columns[entry], device] += sign * loads.values[entry] * slowness[node, device]
