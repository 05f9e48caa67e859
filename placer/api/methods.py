"""The methods by name, and how each is run beside the baselines."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, TypeAlias

from placer.errors import InputError
from placer.files import PathLike
from placer.search.anneal.warm_start import carried_over
from placer.search.baselines.even import even, sharing_devices
from placer.search.baselines.heft import heft
from placer.search.baselines.random import random
from placer.search.baselines.single import single
from placer.search.convergence import CONFIG as CONVERGENCE
from placer.search.driver import Budget, Candidate, Method, Search
from placer.search.grouping import unit_graph
from placer.search.offload.accelerate import MODES
from placer.search.offload.homes import gains_by_free_homes, lifted
from placer.simulator.execution import check_choice
from placer.simulator.record import PlanRecord

if TYPE_CHECKING:
    from torch import nn

    from placer.rl.policy import Policy

PolicyLike: TypeAlias = "Policy | PathLike"
Network: TypeAlias = "nn.Module | None"

Starts = Callable[[Search, dict[str, Candidate]], list[Candidate]]
"""Offers a planner's plans to the search, and returns the best, if one is needed. It may add baselines."""

RANDOM_BASELINE_EVALS = 64

BASELINES: dict[str, Method] = {"single": single, "even": even, "random": random, "heft": heft}

IMPROVERS = {
    "auto": "placer.api.auto:auto",
    "hierarchical": "placer.rl.hierarchical:hierarchical",
    "anneal": "placer.search.anneal.method:refine",
}
"""These start from the baselines, which they take as a second argument. Each is imported on first use."""

STANDALONE = {
    "random": "placer.search.baselines.random:random",
    "etf": "placer.search.baselines.earliest:etf",
    "sct": "placer.search.baselines.earliest:sct",
    "metis": "placer.search.baselines.metis:metis",
    "exact": "placer.search.exact.solver:exact",
    "accelerate-auto": "placer.search.offload.accelerate:accelerate_auto",
    "accelerate-sequential": "placer.search.offload.accelerate:accelerate_sequential",
    "hdp": "placer.rl.baselines.hdp:hdp",
    "seq2seq": "placer.rl.baselines.seq2seq:seq2seq",
    "placeto": "placer.rl.baselines.placeto:placeto",
    "giph": "placer.rl.baselines.giph:giph",
    "policy": "placer.rl.hierarchical:policy_alone",
}
"""These return their own best plan, even if a baseline beats it. `placeto` takes an `:ORDER`."""

FOR_PIPELINES = ("equal-layers", "equal-parameters")
"""The baselines that only the runtime `pipeline` has."""


def method_name(method: str | Method) -> str:
    if callable(method):
        return str(getattr(method, "__name__", type(method).__name__))
    if isinstance(method, str) and method.startswith("placeto:"):
        from placer.rl.baselines.tasks import TRAVERSALS

        check_choice("traversal order", method.removeprefix("placeto:"), tuple(TRAVERSALS))
    else:
        check_choice("method", method, tuple({**IMPROVERS, **BASELINES, **STANDALONE}) + FOR_PIPELINES)
    return method


def policy_users(policy: PolicyLike) -> tuple[str, ...]:
    """The names of the methods that can use this policy."""
    from placer.rl.policy import AGENT, Policy
    from placer.rl.policy_file import read_policy

    if not isinstance(policy, Policy | str | os.PathLike):
        raise InputError(f"policy= takes an rl.Policy or its file's path, not {type(policy).__name__}.")
    agent = AGENT if isinstance(policy, Policy) else read_policy(policy).agent
    return ("auto", agent, "policy") if agent == AGENT else (agent,)


def policy_network(policy: "PolicyLike | None", method: str | Method) -> Network:
    """The search's own copy of the policy, ready for inference."""
    if policy is None:
        return None
    from placer.rl.agents import untrained_network
    from placer.rl.policy import Policy, inference_copy
    from placer.rl.policy_file import load_weights, read_policy

    users = policy_users(policy)
    if not isinstance(method, str) or method.partition(":")[0] not in users:
        raise InputError(
            f"The method {method_name(method)} cannot use this policy. Use the method {' or '.join(users)}, "
            "or leave the policy out."
        )
    if isinstance(policy, Policy):
        return inference_copy(policy)
    file = read_policy(policy)
    if file.config is not None and file.config.start is None and file.done == 0:
        raise InputError(f"{policy} is not trained yet. Run its `placer pretrain` command again to resume.")
    network = untrained_network(file.agent, 0)
    load_weights(network, file, policy)
    return network.eval()


def frees_homes(search: Search, method: str | Method) -> bool:
    """Whether the method should get the problem in which each weight is a unit of its own."""
    if isinstance(method, str) and method in MODES:
        return True
    # A user's method has to ask, since one that places only ops relies on their weights following.
    wants = (
        method in (*IMPROVERS, "policy") if isinstance(method, str) else getattr(method, "free_homes", False)
    )
    return bool(wants) and gains_by_free_homes(search)


def run_baselines(search: Search, seed: int, asked_for: object = None) -> Iterator[tuple[str, Candidate]]:
    """Each baseline's best plan, unless it has none that the problem allows. `even` needs two GPUs."""
    for name, baseline in BASELINES.items():
        if baseline is even and len(sharing_devices(search.problem)) == 1 and name != asked_for:
            continue
        evals = RANDOM_BASELINE_EVALS if baseline is random else math.inf
        side = Search(search.tied, Budget(evals=evals), seed)
        baseline(side)
        if side.best is not None:
            yield name, lifted(search, side.problem, side.best)


def may_win(baseline: str, method: str | Method) -> bool:
    """Whether this baseline's plan may be returned as the method's."""
    return isinstance(method, str) and (
        method in IMPROVERS or (method == baseline and method not in STANDALONE)
    )


def run_method(
    search: Search,
    method: str | Method,
    seed: int,
    baselines: dict[str, Candidate],
    starts: Starts,
    start: PlanRecord | None = None,
    policy: Network = None,
) -> None:
    """Fill `baselines` as they finish, so that an interrupt loses none, and then run the method.

    `policy` is the user's, from `policy_network`.
    """
    trained = {} if policy is None else {"policy": policy}
    for name, found in run_baselines(search, seed, method):
        baselines[name] = found
        if may_win(name, method):
            search.offer_baseline(name, found)
    if callable(method):
        search.annealer = partial(_anneal, baselines, starts)
        if start is not None:
            search.offer_baseline("start", carried_over(search, start))
        search.stage = "search"
        method(search)
    elif method.partition(":")[0] in STANDALONE:
        search.stage = method
        name, *options = method.split(":")
        _load(search, STANDALONE[name])(search, *options, **trained)
    elif method in IMPROVERS and search.problem.has_choices:
        own = []
        if start is not None:
            search.stage = "start"
            own.append(carried_over(search, start))
            search.offer(own[0], wins_ties=True)
        planned = starts(search, baselines)
        plans = [*baselines.values(), *own, *planned]
        if method == "auto" and policy is None and planned:
            _try_annealing(search, planned[0], plans)
        if not search.done:
            _load(search, IMPROVERS[method])(search, plans, **trained)


def _try_annealing(search: Search, planned: Candidate, plans: list[Candidate]) -> None:
    """With no limit given, a planner's plan that leads ends the search, unless a short annealing beats it.

    Where the weights decide the step time, the rest of the search earns about 1%. Where branches or overlap
    matter, annealing usually gains at once, and its plan then joins `plans`. It can be slow to find an
    overlap of copies with the CPU's work, so a plan that is far from the bound gets the whole search.
    """
    budget, penalty, convergence = search.budget, search.penalty, search.budget.convergence
    if convergence is None or penalty is None or search.best is None or search.done:
        return
    if not planned.fits or search.best.cost_ms < planned.cost_ms * (1 - CONVERGENCE.least_gain):
        return
    best_ms, fastest_ms = search.best.timeline.step_ms, search.fastest_ms
    if search.lower_bound_ms < fastest_ms * (1 - CONVERGENCE.trial_gap * penalty.min_gain):
        return
    anneal = _load(search, IMPROVERS["anneal"])
    until_seconds = budget.clock.seconds + convergence.trial_seconds
    search.budget = replace(budget, seconds=min(budget.seconds, until_seconds))
    try:
        anneal(search, plans)
    finally:
        search.budget = budget
    # The penalty may have passed over the fastest plan, which would then hide the best one's gain.
    gain = 1 - min(search.best.timeline.step_ms / best_ms, search.fastest_ms / fastest_ms)
    if gain < CONVERGENCE.trial_gain * penalty.min_gain:
        convergence.end()
    elif not search.done:
        search.set_penalty(penalty)  # annealing ends with the whole penalty, but cannot start with it
        plans.append(search.best)


def settle(search: Search, baselines: dict[str, Candidate], start: PlanRecord | None) -> None:
    """End a penalised search, with a plan that is no slower than one device or than `start`.

    A search that stopped early has not yet counted its whole penalty.
    """
    if search.penalty is None or search.best is None:
        return
    from placer.search.anneal.simplify import renumber, simplify

    if not search.penalty.is_whole:
        simplify(search, unit_graph(search.problem), baselines.values())
    renumber(search)
    search.set_penalty(None)
    if (alone := baselines.get("single")) is not None:
        search.offer_baseline("single", search.exact(alone.placement, alone.order))
    if start is not None:
        search.offer_baseline("start", carried_over(search, start))


def _anneal(baselines: dict[str, Candidate], starts: Starts, search: Search) -> None:
    """The end of `anneal`'s search, for a user's method: its best plan joins the usual starts."""
    own = [] if search.best is None else [search.best]
    for name, found in list(baselines.items()):
        search.offer_baseline(name, found)
    own += starts(search, baselines)
    if not search.done and search.problem.has_choices:
        _load(search, IMPROVERS["anneal"])(search, list(baselines.values()), extra=own)


def _load(search: Search, address: str) -> Callable[..., None]:
    with search.budget.clock.paused():
        function: Callable[..., None] = resolve_name(address)
    return function
