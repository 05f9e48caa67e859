"""Simulates a pipeline's step, stage by stage. simulator/README.md states the rules."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from placer.graph.columns import Floats, Ints, Stage
from placer.simulator.pipeline.memory import StepMemory, step_memory
from placer.simulator.pipeline.microbatch import MicroBatch, sums
from placer.simulator.pipeline.schedules import Passes, passes_of
from placer.simulator.pipeline.stages import Stages, check_stages, default_schedule, stages_on
from placer.simulator.pipeline.times import StepTimes, step_times
from placer.simulator.problem import Placement, Problem
from placer.simulator.program import CHANGE, GATE, RUN, SEND, STEP, LoweredOrder
from placer.simulator.simulator import Scores, Simulator, Timeline, Trace


@dataclass(frozen=True, eq=False)
class PipelineTimeline(Timeline):
    """The ops and transfers are the first micro-batch's. All times count from the start of the step."""

    work: MicroBatch
    stages: Stages
    passes: Passes
    times: StepTimes
    memory: StepMemory
    receivers: Ints  # (transfers,): the kind of pass that each is for


class PipelineSimulator(Simulator):
    """Its units are segments. It raises an `InputError` for a placement that the schedule cannot run."""

    def __init__(self, problem: Problem, threads: int | None = None) -> None:
        super().__init__(problem, threads)
        self.work = MicroBatch.of(problem)

    def lower(self, order: Ints | None = None) -> LoweredOrder:
        """A pipeline has no order to choose, and nothing to lower."""
        return LoweredOrder(
            np.empty(0, STEP), np.empty(0, GATE), np.empty(0, CHANGE), 0, 0, 0, np.empty(0, int)
        )

    def score(self, program: LoweredOrder, placements: Placement) -> Scores:
        timelines = [self.timeline(program, placement) for placement in placements]
        return Scores(*np.array([(it.step_ms, it.busy_ms, it.overflow_bytes) for it in timelines]).T)

    def timeline(self, program: LoweredOrder, placement: Placement) -> PipelineTimeline:
        problem, work = with_schedule(self.problem, placement), self.work
        stages, schedule = stages_on(work.graph, placement[problem.op_unit]), str(problem.execution.schedule)
        check_stages(stages, problem.machine, schedule, work.count, training=work.graph.training)
        return self.run(work, stages, schedule)

    def run(self, work: MicroBatch, stages: Stages, schedule: str) -> PipelineTimeline:
        """`work` is the problem's, perhaps with more modules recomputed."""
        problem, training = self.problem, work.graph.training
        placement = np.zeros(problem.units, np.uint8)
        placement[problem.op_unit] = stages.devices[stages.op_stage]
        passes = passes_of(schedule, len(stages.ranks), len(stages), work.count, training)
        times, memory = step_times(work, stages, passes), step_memory(work, stages, passes, schedule)
        peak_bytes = sums(stages.ranks, memory.peak_bytes, problem.devices)
        load_ms = sums(stages.devices[passes.kind // 2], times.compute_ms[passes.kind], problem.devices)
        load_ms[stages.ranks] += times.update_ms

        first_ms = np.zeros(2 * len(stages))  # when each kind of pass first starts to compute
        firsts = passes.microbatch == 0
        first_ms[passes.kind[firsts]] = (times.finish_ms - times.compute_ms[passes.kind])[firsts]
        runs, sends = self._runs(work, stages, times, first_ms), self._sends(stages, times, first_ms)
        steps = np.append(runs[0], sends[0])
        starts, finishes = np.append(runs[1], sends[1]), np.append(runs[2], sends[2])
        return PipelineTimeline(
            times.step_ms,
            float(load_ms.mean()),
            float(np.maximum(peak_bytes - problem.capacity_bytes, 0).sum()),
            peak_bytes,
            load_ms,
            lambda: Trace(steps, placement, np.ones(1, np.int64), starts, finishes),
            work,
            stages,
            passes,
            times,
            memory,
            sends[3],
        )

    def _runs(
        self, work: MicroBatch, stages: Stages, times: StepTimes, first_ms: Floats
    ) -> tuple[NDArray[np.void], Floats, Floats]:
        """The ops of a pass, and a rank's updates, follow one another from its start."""
        ops, ranks = work.graph.ops, len(stages.ranks)
        time_ms = work.time_ms[np.arange(len(ops.names)), stages.devices[stages.op_stage]]
        is_update = ops.stage == Stage.UPDATE
        group = np.where(is_update, len(first_ms) + stages.op_stage % ranks, 2 * stages.op_stage + ops.stage)
        order, start_ms = np.argsort(group, kind="stable"), np.empty(len(time_ms))
        before_ms = np.cumsum(time_ms[order]) - time_ms[order]
        start_ms[order] = before_ms - before_ms[np.searchsorted(group[order], group[order])]
        start_ms += np.append(first_ms, np.full(ranks, times.update_start_ms))[group]
        steps = np.zeros(len(time_ms), STEP)
        steps["kind"], steps["subject"], steps["unit"] = RUN, np.arange(len(steps)), self.problem.op_unit
        return steps, start_ms, start_ms + time_ms

    def _sends(
        self, stages: Stages, times: StepTimes, first_ms: Floats
    ) -> tuple[NDArray[np.void], Floats, Floats, Ints]:
        """Each tensor that crosses each cut, sharing its message's time by size."""
        sent, flows, cuts = self.work.crossings, self.problem.flows, stages.bounds[1:-1, None]
        cut, index = np.nonzero((sent.first < cuts) & (cuts <= sent.last))
        is_back = sent.is_gradient[index] * 1
        source, target = cut + is_back, cut + 1 - is_back
        order = np.argsort(2 * target + is_back, kind="stable")
        source, target, kind, index = (
            source[order],
            target[order],
            (2 * target + is_back)[order],
            index[order],
        )
        flow = np.searchsorted(flows.tensor, sent.tensor[index])
        size_bytes = flows.size_bytes[flow]
        time_ms = times.receive_ms[kind] * size_bytes / np.maximum(sums(kind, size_bytes), 1)[kind]
        before_ms = np.cumsum(time_ms) - time_ms
        start_ms = (first_ms - times.receive_ms)[kind] + before_ms - before_ms[np.searchsorted(kind, kind)]
        steps, unit = np.zeros(len(flow), STEP), self.problem.op_unit[stages.bounds[:-1]]
        steps["kind"], steps["subject"], steps["unit"], steps["target"] = (
            SEND,
            flow,
            unit[source],
            unit[target],
        )
        return steps, start_ms, start_ms + time_ms, kind


def with_schedule(problem: Problem, placement: Placement) -> Problem:
    """The problem, with the usual schedule for this placement if it is a pipeline's and has none."""
    execution, graph = problem.execution, problem.graph
    if not execution.rules.has_stages or execution.schedule is not None:
        return problem
    stages = stages_on(graph, placement[problem.op_unit])
    schedule = default_schedule(stages, execution.microbatches, training=graph.training)
    return replace(problem, execution=replace(execution, schedule=schedule))
