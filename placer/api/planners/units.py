"""The planner for runtimes that take any device for each unit: the baselines, then a method."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from placer.api.disk_plans import with_expert_cache
from placer.api.measuring import (
    Evaluator,
    run_selection,
    runs_the_model,
    with_measurements,
)
from placer.api.methods import (
    IMPROVERS,
    Starts,
    frees_homes,
    may_win,
    run_baselines,
    run_method,
    settle,
)
from placer.api.planners.disk import constraints_for, with_disk
from placer.api.planners.request import Request
from placer.api.recording import record_of
from placer.api.saving import Saver
from placer.errors import InputError, PlacerError
from placer.machine.machine import Machine
from placer.search.anneal.warm_start import carried_over
from placer.search.convergence import Convergence
from placer.search.driver import Candidate, Search
from placer.search.fit import check_can_fit, nothing_found
from placer.search.offload.accelerate import MODES, with_accelerate
from placer.search.offload.homes import large_model_starts
from placer.search.penalty import penalty_of
from placer.simulator.bounds import lower_bound_ms
from placer.simulator.problem import Problem, problem_for, problem_of
from placer.simulator.record import PassedOver, PlanRecord, SearchRecord
from placer.simulator.simulator import Simulator

LEAST_PASSED_OVER = 0.001
"""A smaller share of the step is not worth a line in the summary."""


class Offloading(NamedTuple):
    """How a kind of model is planned when its weights cannot all stay on the fastest device."""

    starts: Starts = large_model_starts
    # The step times of its library's own ways that are no placement. The plan is no slower, if it can be.
    peers: Callable[[Problem], Mapping[str, float | None]] | None = None
    in_real_runs: bool = False  # whether a search with real runs may store weights away from their readers


LARGE_MODELS = Offloading()


def plan_units(request: Request, saver: Saver, offloading: Offloading = LARGE_MODELS) -> PlanRecord:
    graph, target, evaluator = request.graph, request.target, request.evaluator
    budget, seed, progress = request.budget, request.seed, request.progress
    constraints = constraints_for(request)
    request = with_disk(request, constraints)
    keeps_homes = runs_the_model(evaluator) and not offloading.in_real_runs

    def search_on(machine: Machine) -> Search:
        make = partial(problem_for, graph, machine, request.execution, request.pins, constraints=constraints)
        problem, relaxed = make(), make(with_free_homes=True)
        tied = Search(Simulator(problem), budget, seed, lower_bound_ms(relaxed), progress, relaxed)
        if keeps_homes or not frees_homes(tied, request.method):
            return tied
        search = Search(Simulator(relaxed), budget, seed, tied.lower_bound_ms, progress)
        search.tied = tied.simulator
        return search

    search = search_on(request.machine)
    check_can_fit(search.problem, search.program_order.program)
    if request.is_penalised:
        search.set_penalty(penalty_of(search.problem, request.min_gain))
    if request.is_penalised and not request.has_limit:
        search.budget = replace(budget, convergence=_convergence(search))
    if evaluator is None:
        peers = offloading.peers(search.relaxed) if offloading.peers else {}
        record = with_expert_cache(_simulated(search, request, saver, offloading.starts, peers))
    else:
        record = _measured(search, request, saver, offloading.starts, evaluator, search_on)
        peers = offloading.peers(problem_of(record, with_free_homes=True)) if offloading.peers else {}
    record = replace(record, baselines={**record.baselines, **peers})
    may_map = not request.pin and target in (None, "device-map")
    return with_accelerate(record) if may_map or not MODES.keys().isdisjoint(record.baselines) else record


def _convergence(search: Search) -> Convergence:
    ops, error = len(search.problem.graph), 0.0 if search.penalty is None else search.penalty.min_gain
    return Convergence(ops, near_ms=search.lower_bound_ms / (1 - error))


def _stopped_by(search: Search) -> str:
    budget, reason = search.budget, search.stopped_by or "method"
    if reason == "bound" or budget.convergence is None or budget.limit_seconds == budget.seconds:
        return reason
    return "near" if budget.convergence.is_near else "converged"


def _simulated(
    search: Search, request: Request, saver: Saver, starts: Starts, peers: Mapping[str, float | None]
) -> PlanRecord:
    method, name, seed = request.method, request.name, request.seed
    start, policy = request.start, request.policy
    baselines: dict[str, Candidate] = {}
    saver.watch(
        search, lambda it: _record(search, it, baselines, _search_record(search, name, seed), request)
    )
    try:
        run_method(search, method, seed, baselines, starts, start, policy)
        saver.hold_interrupts()
        stopped_by = _stopped_by(search)
    except KeyboardInterrupt:
        saver.hold_interrupts()
        if start is not None:  # Ctrl-C may have come before the start was scored
            search.stage = "start"
            search.offer(carried_over(search, start))
        if search.best is None or not search.best.fits:
            raise
        stopped_by = "interrupt"
    is_penalised = search.penalty is not None
    settle(search, baselines, start if request.min_gain is None else None)
    _outrun(search, peers)
    if search.best is None or not search.best.fits:
        raise _nothing_found(search, search.best, name)
    record = _record(search, search.best, baselines, _search_record(search, name, seed, stopped_by), request)
    return replace(record, passed_over=_passed_over(search, record.step_ms) if is_penalised else None)


def _outrun(search: Search, peers_ms: Mapping[str, float | None]) -> None:
    """A simpler plan is not worth being slower than a peer. Call with no penalty set."""
    fastest, least_ms = search.fastest, min(filter(None, peers_ms.values()), default=None)
    if search.best and fastest and least_ms and search.best.timeline.step_ms > least_ms:
        search.offer(search.exact(fastest.placement, fastest.order))


def _passed_over(search: Search, step_ms: float) -> PassedOver | None:
    plan = search.fastest
    if plan is None or search.fastest_ms >= step_ms * (1 - LEAST_PASSED_OVER):
        return None
    record = record_of(search.problem, plan.placement, plan.order.ops, plan.timeline, 0.0)
    return PassedOver(record.step_ms, len(np.unique(plan.placement)), record.transfers)


def _search_record(search: Search, name: str, seed: int, stopped_by: str = "interrupt") -> SearchRecord:
    seconds, history = search.budget.clock.seconds, tuple(search.history)
    return SearchRecord(name, seed, search.evals, seconds, stopped_by, history, search.groups)


def _measured(
    first: Search,
    request: Request,
    saver: Saver,
    starts: Starts,
    evaluator: Evaluator,
    search_on: Callable[[Machine], Search],
) -> PlanRecord:
    """Search with real runs. The plan's simulated times are for the machine as those runs corrected it."""
    method, name, seed = request.method, request.name, request.seed
    start, policy = request.start, request.policy
    baselines = dict(run_baselines(first, seed, method))
    eligible = {key for key in baselines if may_win(key, method)}

    def explore(search: Search) -> None:
        def checkpoint(best: Candidate) -> PlanRecord:
            now = search_on(search.problem.machine)
            searched = replace(_search_record(search, name, seed), history=())
            return _record(now, _simulated_on(now, best), {}, searched, request)

        saver.watch(search, checkpoint)
        run_method(search, method, seed, {}, starts, start, policy)

    has_method = list(eligible) != [method]  # a method that is a baseline has nothing to search
    selection = run_selection(
        first, evaluator, baselines, eligible, explore if has_method else None, seed, request.progress
    )
    saver.hold_interrupts()
    if start is not None and selection.stopped_by == "interrupt" and selection.evals == 0:
        raise KeyboardInterrupt  # the start was never scored, so a baseline must not replace its file
    if selection.winner is None:
        raise _nothing_found(first, selection.closest, name)
    last = search_on(selection.problem().machine)
    baselines |= {key: trial.candidate for key, trial in selection.baselines.items()}
    baselines = {key: _simulated_on(last, found) for key, found in baselines.items()}
    seconds, history = first.budget.clock.seconds, selection.history
    searched = SearchRecord(
        name, seed, selection.evals, seconds, selection.stopped_by, history, selection.groups
    )
    winner = _simulated_on(last, selection.winner.candidate)
    return with_measurements(_record(last, winner, baselines, searched, request), selection)


def _simulated_on(search: Search, found: Candidate) -> Candidate:
    return search.exact(found.placement, search.prepare(found.order.ops))


def _record(
    search: Search,
    best: Candidate,
    baselines: Mapping[str, Candidate],
    searched: SearchRecord,
    request: Request,
) -> PlanRecord:
    single, op_unit = baselines.get("single"), search.problem.op_unit
    return replace(
        record_of(search.problem, best.placement, best.order.ops, best.timeline, search.lower_bound_ms),
        baselines={key: found.timeline.step_ms if found.fits else None for key, found in baselines.items()},
        single_device=None if single is None else int(np.bincount(single.placement[op_unit]).argmax()),
        pin=request.pin,
        target=request.target,
        search=searched,
    )


def _nothing_found(search: Search, closest: Candidate | None, name: str) -> PlacerError:
    if closest is None and search.problem.stage_edges is not None:
        remedy = "Use the method 'exact'" if name in IMPROVERS else "Use the method 'auto'"
        return InputError(
            f"No placement that {name} tried is a pipeline of contiguous stages, given where ops may run. "
            f"{remedy}, or pin less, or leave the target out."
        )
    if closest is None:
        return InputError(
            f"The method {name} scored no allowed placement. Have it call search.score(placements)."
        )
    return nothing_found(search.problem, search.program_order.program, closest, name)
