"""A step time that no placement and no order can beat. simulator/README.md gives the arguments."""

from dataclasses import replace

import numpy as np

from placer.graph.columns import Ints
from placer.simulator.bounds import host, loads, memory, offload, passes, paths
from placer.simulator.disk import least_read_ms
from placer.simulator.llama_cpp.bound import layout_bound_ms
from placer.simulator.pipeline.bound import pipeline_bound_ms
from placer.simulator.problem import Problem, problem_for


def lower_bound_ms(problem: Problem, *, fits: bool = True) -> float:
    """The sum over phases of the best of several relaxations. With `fits=False`, memory is ignored."""
    if problem.execution.rules.has_stages:
        return pipeline_bound_ms(problem)
    if problem.disk and problem.machine.disk:  # another plan may keep other weights there
        graph, machine = problem.given_graph, problem.machine
        in_memory = replace(problem.execution, on_disk=(), expert_cache_bytes=0)
        relaxed = problem_for(graph, machine, in_memory, with_free_homes=True)
        roomy = replace(relaxed, capacity_bytes=relaxed.capacity_bytes + graph.weight_bytes * relaxed.is_cpu)
        reads_ms = least_read_ms(relaxed.graph, problem.machine.disk, problem.capacity_bytes.sum())
        return max(lower_bound_ms(roomy, fits=fits), reads_ms * fits)
    if not fits:
        problem = replace(problem, capacity_bytes=np.full(problem.devices, np.inf))
    if problem.execution.rules.takes_flags:
        return layout_bound_ms(problem)
    return sum(
        phase.repeats * _phase_ms(problem, ops)
        for index, phase in enumerate(problem.graph.phases)
        if len(ops := np.flatnonzero(problem.graph.ops.phase == index))
    )


def _phase_ms(problem: Problem, ops: Ints) -> float:
    time_ms = problem.time_ms[ops]
    unit_ms = loads.by_unit(problem, ops, time_ms)
    bounds = [loads.largest_load_ms(problem, ops, unit_ms), memory.load_ms(problem, ops, unit_ms)]
    if problem.execution.is_pipelined:
        return max(bounds)

    tasks = paths.tasks_of(problem, ops)
    path = paths.critical_path(tasks)
    releases = host.releases(problem, ops, tasks)
    bounds.append(paths.makespan_ms(tasks, path, releases))
    bounds.append(memory.path_ms(problem, ops, tasks, path))
    bounds.append(host.issued_ms(problem, ops))
    if problem.execution.rules.copies_block:
        bounds.append(offload.host_ms(problem, ops))
    return max(*bounds, passes.in_turn_ms(problem, ops, tasks, path, releases, max(bounds)))
