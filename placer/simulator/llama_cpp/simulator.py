"""The time of a llama.cpp layout, after ggml's scheduler.

The scheduler cuts a pass into *splits*, the runs of ops on one device. It copies a split's inputs and then
runs it, so ops and copies follow one another, and only a pipelined prompt keeps two devices busy at once.
"""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from placer.cost.llama_cpp import (
    OFFLOAD_TOKENS,
    copied_bytes,
    kernel_ms,
    llama_cpp_costs,
    llama_cpp_fits,
    micro_batches,
    work_of,
)
from placer.graph.columns import Floats, Ints, Role
from placer.simulator.llama_cpp.layout import Layout, Site
from placer.simulator.llama_cpp.memory import Buffers, buffers
from placer.simulator.llama_options import Options
from placer.simulator.problem import Placement, Problem
from placer.simulator.program import CHANGE, FETCH, GATE, RUN, STEP, LoweredOrder
from placer.simulator.simulator import Scores, Simulator, Timeline, Trace

MOST_IN_FLIGHT = 4
"""The scheduler keeps this many copies of a split's inputs, one for each micro-batch under way."""


@dataclass(frozen=True, eq=False)
class LayoutTimeline(Timeline):
    """An op or a copy of the prompt stands for those of all its micro-batches."""

    layout: Layout
    buffers: Buffers  # all are held from the start

    @property
    def placement(self) -> Placement:
        return self.trace().placement


class LlamaCppSimulator(Simulator):
    """It uses no compiled kernel, so that a first run starts at once. Each weight must be its own unit."""

    def __init__(self, problem: Problem, threads: int | None = None) -> None:
        self.problem, self.threads = problem, 1
        self.site = Site(problem.given_graph, problem.machine)
        self.options = problem.execution.llama_cpp or Options(self.site.gpus)
        self._program = _lowered(problem)
        steps, flows = self._program.steps, problem.flows
        self._runs, self._copies = (np.flatnonzero(steps["kind"] == kind) for kind in (RUN, FETCH))
        self._flow, self._source, self._target = (
            steps[name][self._copies].astype(np.int64) for name in ("subject", "unit", "target")
        )
        self._role = problem.graph.tensors.role[flows.tensor[self._flow]]
        self._reader = np.searchsorted(self._runs, self._copies)
        self._prompt_steps = int(self._runs[self.site.is_prompt][-1]) + 1

    def with_options(self, options: Options) -> Self:
        """The simulator of the same problem under other options. The two share their tables."""
        problem, other = self.problem, copy(self)
        vars(other).pop("_sizes", None), vars(other).pop("_tail_ms", None)
        size_bytes = copied_bytes(problem.given_graph, options, problem.flows.tensor, problem.flows.phase)
        other.options = options
        other.problem = replace(
            problem,
            execution=replace(problem.execution, llama_cpp=options),
            time_ms=llama_cpp_costs(problem.given_graph, problem.machine, options).time_ms,
            flows=problem.flows._replace(size_bytes=size_bytes),
        )
        return other

    def lower(self, order: Ints | None = None) -> LoweredOrder:
        return self._program

    def score(self, program: LoweredOrder, placements: Placement) -> Scores:
        found = [self.timeline(program, placement) for placement in placements]
        return Scores(*np.array([(it.step_ms, it.busy_ms, it.overflow_bytes) for it in found]).T)

    def timeline(self, program: LoweredOrder, placement: Placement) -> LayoutTimeline:
        """It is an error if no flags give this placement."""
        devices = placement.astype(np.int64)
        op_devices, homes = devices[self.problem.op_unit], devices[self.problem.weight_unit]
        return self.timeline_of(self.site.layout_of(self.options, op_devices, homes))

    def timeline_of(self, layout: Layout) -> LayoutTimeline:
        """The layout's options may differ from the simulator's only in what changes no kernel."""
        problem, site = self.problem, self.site
        op_devices = site.op_devices(layout)
        placement = problem.placement_of(op_devices, site.homes(layout))
        time_ms, passing = np.zeros(len(self._program.steps)), np.zeros(len(self._program.steps), np.int64)
        time_ms[self._runs] = problem.time_ms[np.arange(len(op_devices)), op_devices]
        made, time_ms_of_copies = self._copy_ms(placement, layout.options)
        time_ms[self._copies[made]], passing[self._copies[made]] = time_ms_of_copies, 1

        prompt, decode = np.split(time_ms, [self._prompt_steps])
        edges = np.cumsum(np.append(0, prompt)), np.cumsum(np.append(0, decode))
        starts, finishes = (np.concatenate([it[part] for it in edges]) for part in (np.s_[:-1], np.s_[1:]))
        if site.is_pipelined(layout) and len(self._sizes) > 1 and layout.layers[0] != layout.layers[-1]:
            saved_ms = self._overlap_ms(prompt, placement[self._program.steps["target"][: len(prompt)]])
            starts[: len(prompt)] -= saved_ms
            finishes[: len(prompt)] -= saved_ms
        step_ms = float(finishes[len(prompt) - 1] + site.model.new_tokens * edges[1][-1])
        op_ms = time_ms[self._runs] * problem.graph.op_repeats
        load_ms = np.bincount(op_devices, op_ms, problem.devices).astype(np.float64)
        held = buffers(site, layout)
        overflow_bytes = float(np.maximum(held.total - problem.capacity_bytes, 0).sum())
        trace = Trace(self._program.steps, placement, passing, starts, finishes)
        return LayoutTimeline(
            step_ms, step_ms, overflow_bytes, held.total, load_ms, lambda: trace, layout, held
        )

    def _copy_ms(self, placement: Placement, options: Options) -> tuple[Ints, Floats]:
        """The copies that are made, and their times. A tensor goes to each device once in a pass."""
        problem, site, cpu = self.problem, self.site, self.site.cpu
        made = np.flatnonzero(placement[self._source] != placement[self._target])
        keys = self._flow[made] * problem.devices + placement[self._target[made]]
        made = made[np.unique(keys, return_index=True)[1]]
        source, target = placement[self._source[made]], placement[self._target[made]]
        flow, role, reader = self._flow[made], self._role[made], self._reader[made]

        # Activations pass through pinned buffers. A cache is never pinned, nor are mapped weights.
        is_pinned = (role == Role.ACTIVATION) | ((role == Role.WEIGHT) & (not options.mmap))
        ms_per_byte = np.stack([problem.ms_per_byte, problem.pinned_ms_per_byte])[is_pinned * 1]
        latency_ms = problem.latency_ms + llama_cpp_fits()["copy_ms"] * (1 - np.eye(problem.devices))
        passes = np.where(
            site.is_prompt[reader] & (site.op_layer[reader] != site.output_layer), len(self._sizes), 1
        )
        is_rpc = np.array([at in site.names and site.is_rpc(at) for at in range(problem.devices)])
        stop = np.where(is_rpc[source] | is_rpc[target], cpu, source)  # servers talk only to the main host
        time_ms = sum(
            passes * latency_ms[hop]
            + problem.flows.size_bytes[flow] * ms_per_byte[np.arange(len(made)), *hop]
            for hop in ((source, stop), (stop, target))
        )
        is_offloaded = (role == Role.WEIGHT) & (site.op_weight[reader] >= 0)
        is_offloaded &= problem.weight_unit[site.op_weight[reader]] == self._source[made]
        return made, time_ms + is_offloaded * self._tail_ms[reader]

    def _overlap_ms(self, time_ms: Floats, devices: Placement) -> Floats:
        """How much earlier each step of the prompt runs when the devices form a pipeline.

        The first micro-batch passes through every stage, and the others follow at the pace of the slowest.
        The host can issue only so many ops ahead, so with long stages few micro-batches are under way. It
        also waits for each RPC device but the last.
        """
        is_first = np.append(True, devices[1:] != devices[:-1])
        stage, stage_devices = np.cumsum(is_first) - 1, devices[is_first].tolist()
        stage_ms = np.bincount(stage, time_ms)
        serial_ms = np.cumsum(stage_ms)
        ops = np.bincount(stage[self._runs[self.site.is_prompt]]).max()
        paced_ms = serial_ms / np.clip(0.5 + llama_cpp_fits()["queued_ops"] / ops, 1, MOST_IN_FLIGHT)
        if any(map(self.site.is_rpc, stage_devices)):
            paced_ms = np.append(serial_ms[:-1], serial_ms[-2:][0])
        paced_ms = np.maximum(paced_ms, np.maximum.accumulate(stage_ms))
        return np.asarray((1 - self._sizes[0] / self._sizes.sum()) * (serial_ms - paced_ms)[stage])

    @cached_property
    def _sizes(self) -> Ints:
        return micro_batches(self.site.model.prompt, self.options)

    @cached_property
    def _tail_ms(self) -> Floats:
        """(ops,): the CPU's time for the micro-batches that are too small to copy weights for."""
        graph, small = self.site.graph, self._sizes[self._sizes < OFFLOAD_TOKENS]
        return kernel_ms(work_of(graph, self.options, small), self.problem.machine.devices[self.site.cpu])


def _lowered(problem: Problem) -> LoweredOrder:
    """Each op, after a possible copy of each tensor that it reads. A step's gate is its own index."""
    flows, ops = problem.flows, np.arange(len(problem.graph))
    steps = np.zeros(len(ops) + len(flows.end_flows), STEP)
    runs, copies = ops + flows.end_starts[1:], np.arange(len(flows.end_flows)) + flows.end_ops
    steps["kind"][runs], steps["subject"][runs] = RUN, ops
    steps["unit"][runs] = steps["target"][runs] = problem.op_unit
    steps["kind"][copies], steps["subject"][copies] = FETCH, flows.end_flows
    steps["unit"][copies], steps["target"][copies] = (
        flows.home[flows.end_flows],
        problem.op_unit[flows.end_ops],
    )
    steps["gate"] = np.arange(len(steps))
    return LoweredOrder(steps, np.zeros(0, GATE), np.zeros(0, CHANGE), 0, 0, np.inf, ops[:0])
