"""What a timetable says of each unit: when it is busy, and how late its tensors would be if they crossed."""

import numpy as np
from scipy.sparse import csr_array

from placer.graph.columns import Floats, Ints
from placer.graph.sets import numbered
from placer.search.grouping import UnitGraph
from placer.search.partition.config import PARTITION
from placer.search.partition.multilevel import Level
from placer.search.sharing import held_bytes
from placer.simulator.problem import Problem, typical_link


class Costs:
    def __init__(self, problem: Problem, graph: UnitGraph, devices: Ints) -> None:
        self._problem, self._graph, self._held_bytes = problem, graph, held_bytes(problem)
        self._unit_ms = problem.finite_unit_time_ms[:, devices]
        self.op_ms: Floats = np.nan_to_num(problem.time_ms[:, devices].min(axis=1), posinf=0.0)
        self.typical_ms = float((self.op_ms**2).sum() / max(self.op_ms.sum(), 1e-300))
        paths, module = numbered(problem.graph.ops.modules)
        self._is_inside = (module[problem.edges.source] == module[problem.edges.target]) & (len(paths) > 1)

    def finest_level(self, middle_ms: Floats) -> Level:
        start_ms = np.maximum(middle_ms - self.op_ms / 2, 0)
        # Slow links can stretch a timetable far beyond its work, so the slots are limited in number.
        slot_ms = max(PARTITION.slot * self.typical_ms, middle_ms.max() / len(middle_ms))
        loads = self._loads(start_ms / slot_ms, (start_ms + self.op_ms) / slot_ms)
        return Level(
            self._cuts(start_ms), loads, loads.sum(axis=1), self._unit_ms / slot_ms, self._held_bytes
        )

    def _loads(self, starts: Floats, finishes: Floats) -> csr_array:
        """(units, slots), from the ops' times in slots."""
        first = starts.astype(np.int64)
        counts = finishes.astype(np.int64) - first + 1
        op = np.repeat(np.arange(len(starts)), counts)
        slot = np.arange(len(op)) - (np.cumsum(counts) - counts - first)[op]
        shares = np.minimum(finishes[op], slot + 1) - np.maximum(starts[op], slot)
        return csr_array((shares, (self._problem.op_unit[op], slot)), (self._problem.units, slot.max() + 1))

    def _cuts(self, start_ms: Floats) -> csr_array:
        """(units, units), in typical ops."""
        problem, graph, edges = self._problem, self._graph, self._problem.edges
        latency_ms, ms_per_byte = typical_link(problem)
        slack_ms = np.maximum(start_ms[edges.target] - (start_ms + self.op_ms)[edges.source], 0)
        crossing_ms = (latency_ms + edges.size_bytes * ms_per_byte) * edges.has_tensor
        lateness = (crossing_ms - slack_ms) / self.typical_ms + PARTITION.wait
        lateness[self._is_inside] *= PARTITION.module_weight
        late = np.flatnonzero(lateness > 0)
        costs = np.append(lateness[late], PARTITION.traffic_weight * graph.cut_ms / self.typical_ms)
        one = np.append(problem.op_unit[edges.source[late]], graph.one)
        other = np.append(problem.op_unit[edges.target[late]], graph.other)
        cuts = csr_array((costs, (one, other)), (problem.units, problem.units))
        return cuts + cuts.T
