"""What each part of the learner earns, on models and machines that pre-training never saw.

    python -m benchmarks.learning FOLDER DATA [--seeds 5] [--only greedy,evals,time,parts,large] [--part 0/2]

Every search has one core. Two processes with `--part 0/2` and `1/2` share the timed runs, and a third without
it then prints the whole tables. `--only peers` puts `placeto` and `giph` in the rollouts' place, after
pre-training them. Use a new folder after changing the policy. Step times are simulated. A
spread is half the range over the seeds.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import placer
from benchmarks.datasets import pipedream
from benchmarks.workbench import Case, Workbench, arguments, print_table, workbench
from graphs.planted import planted
from placer.api.methods import policy_network, run_baselines
from placer.graph.columns import Floats
from placer.rl.agents import untrained_network
from placer.rl.baselines.giph import giph
from placer.rl.baselines.placeto import placeto
from placer.rl.config import CONFIG, LearnerConfig, NoiseConfig
from placer.rl.hierarchical import hierarchical
from placer.rl.policy import Policy
from placer.search.anneal.method import Rollouts, refine
from placer.search.driver import Budget, Candidate, Method, Search
from placer.search.grouping import UnitGraph
from placer.search.list_scheduling import ListScheduler
from placer.simulator.simulator import one_core

FEW_EVALS, PEER_ITERATIONS = 256, 80
HEURISTICS = ("heft", "etf", "sct")


def held_out(bench: Workbench, data: Path) -> list[Case]:
    cases = [bench.model(name) for name in ("inception", "experts", "nmt8")] + [bench.model("nmt4", "eager")]
    cases += [bench.model("nmt4", machine=machine) for machine in ("unequal GPUs", "slow links")]
    (nasnet,) = (it for it in pipedream(data) if it.name == "nasnetamobile on 4")
    return [
        *cases,
        Case("PipeDream's nasnetamobile on 4", nasnet.graph, nasnet.machine, "ideal"),
        _planted(2000),
    ]


def _planted(ops: int) -> Case:
    cut = planted(ops)
    return Case(f"Planted, {ops:,} ops", placer.from_networkx(cut.digraph), cut.machine, "ideal")


def _without(*names: str) -> Policy:
    """The shipped policy, with these of its modules as they are before training."""
    policy, untrained = Policy.load(), untrained_network("hierarchical", 0)
    for name in names:
        policy.get_submodule(name).load_state_dict(untrained.get_submodule(name).state_dict())
    return policy


def _baselines(search: Search) -> list[Candidate]:
    found = dict(run_baselines(search, 0))
    for name, plan in found.items():
        search.offer_baseline(name, plan)
    return list(found.values())


def _variant(name: str, policy: Policy | None, config: LearnerConfig = CONFIG) -> Method:
    def method(search: Search) -> None:
        baselines = _baselines(search)
        if policy is None:
            refine(search, baselines)
        else:
            hierarchical(search, baselines, policy, config)

    method.__name__ = name
    return method


def variants() -> dict[str, Method]:
    """All have the same starts and finish. With the networks off, rollouts follow the heuristic prior, at
    random levels of grouping.
    """
    untrained, noise = _without("grouper", "placer", "decoder"), CONFIG.noise
    no_grouper = replace(CONFIG, noise=replace(noise, edges=0), guidance=0)
    no_placer = replace(CONFIG, noise=replace(noise, positions=0, layouts=0))
    no_decoder = replace(CONFIG, noise=replace(noise, decoder=(0, 0, 0, 0)))
    off = replace(CONFIG, noise=NoiseConfig(0, 0, 0, 0, (0, 0, 0, 0)), rate=0, guidance=0)
    return {
        "Shipped": _variant("shipped", Policy.load()),
        "Networks off": _variant("off", untrained, off),
        "No rollouts (`anneal`)": _variant("anneal", None),
        "No grouper": _variant("no-grouper", _without("grouper"), no_grouper),
        "No placer": _variant("no-placer", _without("placer"), no_placer),
        "No decoder": _variant("no-decoder", _without("decoder.schedule"), no_decoder),
        "No message passing": _variant("no-messages", _without("grouper.readout", "placer.readout")),
        "No pre-training": _variant("untrained", untrained),
        "No learning in the search": _variant("frozen", Policy.load(), replace(CONFIG, rate=0)),
    }


def _peer(bench: Workbench, agent: Callable[..., None]) -> Method:
    """The agent has the share of the time that the rollouts have, and the same annealing follows."""
    name = agent.__name__
    path = bench.folder / f"{name}.json"
    flags = ["--agent", name, "--lessons", str(PEER_ITERATIONS), "--workers", "1", "-o", str(path)]
    subprocess.run(
        [sys.executable, "-m", "placer", "pretrain", *flags], check=True, stdout=subprocess.DEVNULL
    )
    network = policy_network(path, name)

    def learner(_: ListScheduler, graph: UnitGraph, rough_ms: float) -> Rollouts:
        def rollouts(own: Search) -> tuple[list[Candidate], UnitGraph]:
            clock, share = own.budget.clock, CONFIG.time_share
            budget = Budget(seconds=share * own.budget.seconds + (1 - share) * clock.seconds, clock=clock)
            side = Search(own.simulator, budget, int(own.rng.integers(2**63)))
            agent(side, policy=network)
            return [] if side.best is None else [own.evaluate(side.best.placement, side.best.order)], graph

        return rollouts

    def method(search: Search) -> None:
        refine(search, _baselines(search), learner)

    method.__name__ = name
    return method


def _timed_ms(bench: Workbench, case: Case, method: Any) -> Floats:
    return np.array([row["step_ms"] for row in bench.runs(case, method)], float)


def _counted_ms(case: Case, method: Any, evals: int, seeds: int) -> Floats:
    settings: dict[str, Any] = {"runtime": case.runtime, "evals": evals, "method": method}
    return np.array(
        [placer.place(case.graph, case.machine, seed=it, **settings).step_ms for it in range(seeds)]
    )


def _spread(values: Floats) -> str:
    return f"{values.mean():.3f}" + (f" ±{np.ptp(values) / 2:.3f}" if len(values) > 1 else "")


def _table(title: str, cases: list[Case], columns: list[str], ratios_of: Callable[[Case], Any]) -> None:
    """`ratios_of` gives (columns, seeds)."""

    def rows() -> Iterator[list[str]]:
        ratios = []
        for case in cases:
            ratios.append(np.array(ratios_of(case)))
            yield [case.name, *map(_spread, ratios[-1])]
        yield ["Geometric mean", *map(_spread, np.exp(np.log(ratios).mean(axis=0)))]

    print_table([title, *columns], rows())
    print()


def equal_time(bench: Workbench, cases: list[Case], methods: Mapping[str, Method]) -> None:
    def ratios(case: Case) -> Floats:
        times_ms = np.array([_timed_ms(bench, case, method) for method in methods.values()])
        return np.asarray(times_ms / times_ms[0].mean())

    _table(f"{bench.seconds:g} s, over the shipped policy's", cases, list(methods), ratios)


def greedy(cases: list[Case]) -> None:
    def ratios(case: Case) -> list[Floats]:
        best_ms = min(_counted_ms(case, it, 10**6, 1)[0] for it in HEURISTICS)
        return [_counted_ms(case, "policy", 1, 1) / best_ms]

    _table(f"Over the best of {', '.join(HEURISTICS)}", cases, ["One greedy rollout"], ratios)


def few_evals(bench: Workbench, cases: list[Case], methods: Mapping[str, Method]) -> None:
    def ratios(case: Case) -> list[Floats]:
        searched_ms = _timed_ms(bench, case, methods["Shipped"]).mean()
        return [_counted_ms(case, it, FEW_EVALS, bench.seeds) / searched_ms for it in methods.values()]

    _table(f"{FEW_EVALS} evaluations, over a {bench.seconds:g} s search", cases, list(methods), ratios)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds `pipedream`.")
    parser.add_argument("--only", default="greedy,evals,time,parts,large")
    parser.add_argument("--part", default="0/1")
    parser.set_defaults(seeds=5)
    options = parser.parse_args()
    bench, (part, parts), only = (
        workbench(options),
        map(int, options.part.split("/")),
        options.only.split(","),
    )
    cases, methods = held_out(bench, options.data)[part::parts], variants()
    on_and_off, quick = dict(list(methods.items())[:2]), replace(bench, seconds=1)
    with one_core():
        if "greedy" in only:
            greedy(cases)
        if "time" in only:
            equal_time(bench, cases, on_and_off)
        if "parts" in only:
            equal_time(quick, cases, methods)
        if "evals" in only:
            few_evals(bench, cases, methods)
        if "large" in only:
            equal_time(bench, [bench.model("nmt8-unrolled"), _planted(80_000)][part::parts], on_and_off)
        if "peers" in only:
            equal_time(quick, cases, on_and_off | {it.__name__: _peer(bench, it) for it in (placeto, giph)})


if __name__ == "__main__":
    main()
