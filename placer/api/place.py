"""`place`: the baselines, then a method, within one budget."""

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from numbers import Real

from placer.api.measuring import (
    Evaluator,
    checked_evaluator,
)
from placer.api.methods import (
    IMPROVERS,
    PolicyLike,
    method_name,
    policy_network,
)
from placer.api.plan import Plan
from placer.api.plan.assignments import Assignment, kept_pins, pins_by_name, read_assignment
from placer.api.planners import planner_for
from placer.api.planners.chunks import as_started, plan_with_chunks
from placer.api.planners.request import Request
from placer.api.precompile import precompiling
from placer.api.recording import check_seed, checked_execution, checked_inputs
from placer.api.saving import Saver
from placer.cost.memory import Margin
from placer.cost.profile import Profile
from placer.cost.profiled import with_profile
from placer.errors import InputError, PlacerWarning
from placer.files import PathLike
from placer.graph.checkpoints import Recompute
from placer.graph.graph import Graph
from placer.machine.machine import Machine
from placer.search.anneal.warm_start import check_same_ops
from placer.search.clock import Clock
from placer.search.driver import Budget, Method, Progress
from placer.search.offload.accelerate import MODES
from placer.simulator.record import PlanRecord
from placer.simulator.segments import for_pins

DEFAULT_SECONDS = 10.0
NO_TARGET = "none"
"""Drops the target of the plan to start from."""


def place(
    graph: Graph,
    machine: Machine | PathLike | None = None,
    *,
    method: str | Method = "auto",
    objective: str = "latency",
    runtime: str | None = None,
    time_limit: float | None = None,
    evals: int | None = None,
    seed: int = 0,
    pin: Assignment | None = None,
    start: Plan | PathLike | None = None,
    output: PathLike | None = None,
    target: str | None = None,
    margin: Margin = None,
    profile: Profile | PathLike | None = None,
    evaluator: Evaluator | Callable[[Plan], float] | None = None,
    policy: "PolicyLike | None" = None,
    progress: Callable[[Progress], None] | None = None,
    min_gain: float | None = None,
    microbatches: int = 1,
    schedule: str | None = None,
    recompute: Recompute = None,
) -> Plan:
    """The best plan that `method` finds among those that fit. Raises `NoFitError` if it finds none.

    A more complicated plan wins only if it saves the share `min_gain` of the step. By default that is the
    prediction's expected error, and 0 gives the fastest plan. With `microbatches`, a step runs the graph that
    many times, and accumulates the gradients for one update. The runtime "pipeline" overlaps those runs in a
    `schedule`. `recompute` names modules to checkpoint: paths or globs, True for every block, or False for
    none. The search chooses either if it is None.

    The search stops after `time_limit` seconds (baselines included, compilation not), after `evals`
    evaluations, at the lower bound, or on Ctrl-C. With neither limit it stops when it has converged, or
    after 10 s. With `evals` alone, a seed gives the same plan every time.
    `pin` fixes ops, modules or weights to devices. `start` is an earlier plan to improve on, perhaps for
    another machine, and brings its pins and target unless others are given.
    `target` keeps the search to what an export format can say.
    `profile` replaces estimated op times with measured ones. An `evaluator` chooses the plan:
    a `Measured` by real runs, or a function by the ms that it returns for each candidate `Plan`.
    `policy` is an `rl.Policy` or its file, in place of the shipped one, and is not changed.
    A long prompt from `from_hf` may be recorded again in chunks, and the plan's `graph` is then the new one.
    `margin` is the memory to keep free on each device: a share such as 0.1, or a size such as "1 GiB".
    `output` is a file for the plan. A long search also saves its best plan so far there, for `start` to
    resume from. If the last save fails, the `InputError` holds the result as its `plan`.
    """
    graph, machine = checked_inputs(graph, machine, margin)
    machine = with_profile(machine, graph, profile)
    name, network = method_name(method), policy_network(policy, method)
    budget = checked_budget(time_limit, evals)
    check_seed(seed)
    evaluator = checked_evaluator(evaluator)
    is_penalised = _checked_min_gain(min_gain, method, evaluator)

    saver, earlier = Saver(output, budget.clock), None
    if start is not None:
        earlier = _checked_start(start, method)
        graph = as_started(graph, earlier.graph)
        check_same_ops(graph, earlier.graph)
        saver.spare(start, earlier)
        if microbatches == 1 < earlier.microbatches:
            warnings.warn(
                f"The plan to start from has {earlier.microbatches} micro-batches, and this search has one, "
                f"which takes less memory. To keep them, add microbatches={earlier.microbatches}.",
                PlacerWarning,
                stacklevel=2,
            )
        pin, target = kept_pins(earlier, machine) if pin is None else pin, target or earlier.target
    target = None if target == NO_TARGET else target

    def report(state: Progress) -> None:
        saver.save_if_due()
        if progress is not None:
            progress(state)

    with saver:
        with budget.clock.skipping_compilation(), precompiling():
            by_accelerate = isinstance(method, str) and method in MODES
            execution = checked_execution(
                graph, runtime, objective, microbatches, schedule, by_accelerate=by_accelerate, target=target
            )
            pins, on_disk = read_assignment(for_pins(graph, execution), machine, pin, None, "pin")
            execution = replace(execution, on_disk=on_disk)
            request = Request(
                graph=graph,
                machine=machine,
                execution=execution,
                pins=pins,
                pin=pins_by_name(machine, pin),
                target=target,
                method=method,
                name=name,
                seed=int(seed),
                budget=budget,
                has_limit=time_limit is not None or evals is not None,
                start=earlier,
                policy=network,
                evaluator=evaluator,
                min_gain=min_gain,
                is_penalised=is_penalised,
                recompute=recompute,
                progress=report,
            )
            record = plan_with_chunks(planner_for(request), request, saver)
        return saver.finish(record)


def _checked_min_gain(min_gain: float | None, method: str | Method, evaluator: Evaluator | None) -> bool:
    """Whether the search weighs a plan's complexity."""
    if min_gain is not None and not (isinstance(min_gain, Real) and 0 <= min_gain < 1):
        raise InputError(f"`min_gain` is a share from 0 to below 1, such as 0.05 for 5%, not {min_gain!r}.")
    weighs = evaluator is None and isinstance(method, str) and method in IMPROVERS
    if min_gain and not weighs:
        raise InputError(
            f"`min_gain` is for the methods {', '.join(IMPROVERS)}, with no evaluator. Any other search "
            "returns the fastest plan that it finds, so leave `min_gain` out."
        )
    return weighs


def _checked_start(start: Plan | PathLike, method: str | Method) -> PlanRecord:
    if isinstance(method, str) and method not in IMPROVERS:
        raise InputError(
            f"The method {method_name(method)} does not start from a plan. Use one of "
            f"{', '.join(IMPROVERS)}, or leave the start out."
        )
    if not isinstance(start, Plan | str | os.PathLike):
        raise InputError(f"start= takes a Plan or its file's path, not {type(start).__name__}.")
    return (start if isinstance(start, Plan) else Plan.load(start))._record


def checked_budget(time_limit: float | None, evals: int | None) -> Budget:
    if time_limit is not None and not (isinstance(time_limit, Real) and 0 < time_limit < math.inf):
        raise InputError(f"The time limit is a number of seconds above zero, not {time_limit!r}.")
    if evals is not None and not (isinstance(evals, Real) and 1 <= evals < math.inf and evals == int(evals)):
        raise InputError(f"`evals` is a whole number from 1 up, not {evals!r}.")
    if time_limit is None:
        time_limit = DEFAULT_SECONDS if evals is None else math.inf
    return Budget(time_limit, math.inf if evals is None else evals, Clock())
