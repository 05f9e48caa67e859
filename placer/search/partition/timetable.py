"""Timetables: about when each op runs in a good plan. Each is midway between an early and a late schedule."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from placer.graph.columns import Bools, Floats, Ints
from placer.search.list_scheduling import UNPLACED, Direction, ListScheduler, Schedule, earliest_finishes


class Timetable(NamedTuple):
    middle_ms: Floats  # (ops,): halfway through each op
    step_ms: float  # of the early schedule
    order: Ints  # by `middle_ms`, within each section


def relaxed_timetable(scheduler: ListScheduler, devices: Ints, order: Ints) -> Timetable:
    """With the priorities `order`, if transfers were free and each op could choose among `devices` alone."""
    problem, ops = scheduler.problem, np.arange(len(order))
    directions = [it._replace(size_bytes=np.full(len(it.size_bytes), -1.0)) for it in scheduler.directions]
    time_ms = np.ascontiguousarray(problem.time_ms[:, devices])
    time_ms[np.isinf(time_ms).all(axis=1)] = 0.0
    plan = Schedule(np.full(len(ops), UNPLACED, np.uint8), order)
    return _midway(directions, plan, ops, time_ms, problem.issue_ms, ~problem.is_cpu[devices])


def timetable_of(scheduler: ListScheduler, plan: Schedule) -> Timetable:
    problem = scheduler.problem
    return _midway(
        scheduler.directions, plan, problem.op_unit, problem.time_ms, problem.issue_ms, ~problem.is_cpu
    )


def _midway(
    directions: Sequence[Direction],
    plan: Schedule,
    op_unit: Ints,
    time_ms: Floats,
    issue_ms: Floats,
    is_issued: Bools,
) -> Timetable:
    def run(direction: Direction, order: Ints, is_issued: Bools) -> tuple[Floats, float]:
        no_memory = np.zeros(len(plan.placement)), np.zeros(len(is_issued))
        start_ms, finish_ms = earliest_finishes(
            direction, order, op_unit, time_ms, issue_ms, is_issued, *no_memory, plan.placement.copy()
        )
        return (start_ms + finish_ms) / 2, float(finish_ms.max())

    (forwards, backwards), ops = directions, plan.order
    early_ms, step_ms = run(forwards, ops, is_issued)
    before_end_ms, end_ms = run(backwards, ops[::-1].copy(), np.zeros_like(is_issued))
    middle_ms = (early_ms + max(end_ms, step_ms) - before_end_ms) / 2
    return Timetable(middle_ms, step_ms, ops[np.lexsort((middle_ms[ops], forwards.sections[ops]))])
