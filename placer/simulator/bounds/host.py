"""When the host could first have issued each op. simulator/README.md gives the argument, under "Host"."""

import numpy as np

from placer.graph.columns import Floats, Ints, Stage
from placer.simulator.bounds import loads, paths
from placer.simulator.problem import Problem


def host_ms(problem: Problem, ops: Ints) -> Floats:
    """(ops, devices): a thread's time for each op. It issues an accelerator's op, and runs a CPU's."""
    time_ms = problem.time_ms[ops]
    return np.where(problem.is_cpu | np.isinf(time_ms), time_ms, problem.issue_ms[ops, None])


def issued_ms(problem: Problem, ops: Ints) -> float:
    """Under `scheduled`, the host's thread is one more worker, which stands for all the accelerators."""
    is_cpu = problem.is_cpu
    if not problem.execution.rules.links_queue or is_cpu.all():
        return 0.0
    time_ms = host_ms(problem, ops)
    workers = np.column_stack([time_ms[:, ~is_cpu].min(axis=1), time_ms[:, is_cpu]])
    return loads.shared_ms(loads.by_unit(problem, ops, workers))


def releases(problem: Problem, ops: Ints, tasks: paths.Tasks) -> Floats:
    """(ops, devices): no op of this phase starts sooner."""
    own_ms = np.where(problem.is_cpu, 0.0, problem.issue_ms[ops, None])
    if not problem.execution.rules.copies_block:
        return own_ms
    tasks = tasks._replace(time_ms=host_ms(problem, ops))
    reached_ms, began_ms = np.zeros(len(ops)), 0.0
    for stage in Stage:  # the threads join between the passes
        if len(inside := np.flatnonzero(problem.graph.ops.stage[ops] == stage)):
            bound = _by_device_threads_ms if stage == Stage.BACKWARD else _in_turn_ms
            done_ms = began_ms + bound(paths.subset(tasks, inside), problem)
            reached_ms[inside], began_ms = done_ms[:-1], done_ms[-1]
    return reached_ms[:, None] + own_ms


def _by_device_threads_ms(tasks: paths.Tasks, problem: Problem) -> Floats:
    """`_in_turn_ms` with a thread for each accelerator. The ops of one path are still issued in turn."""
    path = paths.critical_path(tasks)
    chain = paths.subset(tasks, path)
    kept = chain.target == chain.source + 1  # so that a sum with several writers crosses only once
    along_ms = _in_turn_ms(
        chain._replace(
            source=chain.source[kept], target=chain.target[kept], crossing_ms=chain.crossing_ms[kept]
        ),
        problem,
    )
    done_ms = np.zeros(len(tasks.unit) + 1)
    done_ms[path], done_ms[-1] = along_ms[:-1], max(along_ms[-1], loads.shared_ms(tasks.time_ms))
    return done_ms


def _in_turn_ms(tasks: paths.Tasks, problem: Problem) -> Floats:
    """(tasks + 1,): the least sum of the times before each task, with the copies that block the host.

    A small op is quicker to run on a CPU than to issue, but its tensors then have to cross. Each op keeps
    only its most expensive edge out. That leaves trees, for which dynamic programming finds the best sides.
    """
    count = len(tasks.unit)
    on_cpu, elsewhere = (
        tasks.time_ms[:, side].min(axis=1, initial=np.inf).tolist()
        for side in (problem.is_cpu, ~problem.is_cpu)
    )
    reader, copy_ms = np.full(count, -1), np.zeros(count)
    by_cost = np.lexsort((-tasks.target, tasks.crossing_ms))
    reader[tasks.source[by_cost]], copy_ms[tasks.source[by_cost]] = (
        tasks.target[by_cost],
        tasks.crossing_ms[by_cost],
    )
    counted_ms, added_ms = [0.0] * count, [0.0]
    for op, (parent, cost_ms) in enumerate(zip(reader.tolist(), copy_ms.tolist(), strict=True)):
        least_ms = min(on_cpu[op], elsewhere[op])
        added_ms.append(least_ms - counted_ms[op])
        if parent >= 0:
            on_cpu[parent] += min(on_cpu[op], elsewhere[op] + cost_ms)
            elsewhere[parent] += min(elsewhere[op], on_cpu[op] + cost_ms)
            counted_ms[parent] += least_ms
    return np.cumsum(added_ms)
