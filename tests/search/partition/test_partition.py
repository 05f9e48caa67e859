from dataclasses import replace

import numpy as np
import pytest

import placer
from graphs import nmt
from graphs.planted import planted
from placer.search.driver import Budget, Search
from placer.search.grouping import unit_graph
from placer.search.list_scheduling import ListScheduler
from placer.search.partition.method import best_partition
from placer.search.partition.timetable import relaxed_timetable
from placer.simulator.problem import FREE, Pins, check_order, make_problem
from placer.simulator.simulator import Simulator
from tests.cases import graph_of, machine_of
from tests.random_cases import random_graph, random_machine


def partitions(problem, evals=30):
    search = Search(Simulator(problem), Budget(evals=evals))
    return best_partition(search, ListScheduler(problem), unit_graph(problem))


def chains(count, length, **attributes):
    """Each op takes 1 ms, and each tensor 5 ms to cross. All chains hang on one op that takes no time."""
    times_ms = {"root": 0} | {f"{chain}.{at}": 1 for at in range(length) for chain in range(count)}
    edges = [("root", f"{chain}.0", 0) for chain in range(count)]
    edges += [(f"{chain}.{at}", f"{chain}.{at + 1}", 5) for chain in range(count) for at in range(length - 1)]
    return graph_of(times_ms, edges, **attributes)


def test_each_of_three_chains_gets_a_device_of_its_own():
    (plan,) = partitions(make_problem(chains(3, 40), machine_of("x", "x", "x")))
    assert plan.timeline.step_ms == 40


def test_a_lone_chain_is_not_spread():
    (plan,) = partitions(make_problem(chains(1, 40), machine_of("x", "x", "x")))
    assert plan.timeline.step_ms == 40


def test_the_long_chain_goes_to_the_device_that_holds_it():
    graph = graph_of(
        dict.fromkeys(range(20), 1), [(at, at + 1, 5) for at in range(19)], weight_bytes={7: 500}
    )
    small, large = machine_of("x", "x", memory_bytes=1000).devices
    machine = replace(machine_of("x", "x"), devices=(replace(small, memory_bytes=100), large))
    (plan,) = partitions(make_problem(graph, machine))
    assert plan.fits
    assert plan.timeline.step_ms == 20


@pytest.mark.parametrize("settings", [{"reads": 10}, {"transfer": 8}])
def test_a_partition_closes_most_of_hefts_gap_to_a_planted_optimum(settings):
    case = planted(2000, seed=5, **settings)
    graph = placer.from_networkx(case.digraph)
    heft_ms = placer.place(graph, case.machine, method="heft").step_ms
    (plan,) = partitions(make_problem(graph, case.machine))
    assert 0 <= plan.timeline.step_ms - case.optimum_ms < (heft_ms - case.optimum_ms) / 3


def test_all_the_calls_of_a_recurrent_cell_stay_together():
    graph = placer.from_torch(**nmt.build(layers=3, steps=12, words=1000, fused=False))
    problem = make_problem(graph, placer.Machine.load("3x t4"), "scheduled")
    (plan,) = partitions(problem)
    device, module = plan.placement[problem.op_unit], np.array(graph.ops.modules)
    work_ms = [
        np.bincount(device, problem.time_ms[:, 0] * (module == f"encoder.{layer}"), 3) for layer in range(3)
    ]
    assert sorted(it.argmax() for it in work_ms) == [0, 1, 2]
    assert all(it.max() > 0.9 * it.sum() for it in work_ms)


def test_partitions_of_random_problems_keep_their_pins_and_have_valid_orders():
    made = 0
    for seed in range(80):
        rng = np.random.default_rng(seed)
        graph, machine = random_graph(rng), random_machine(rng)
        pins = Pins(np.full(len(graph), FREE), np.full(len(graph.weights.tensor), FREE))
        pins.ops[0] = rng.integers(len(machine.devices))
        problem = make_problem(graph, machine, "scheduled", pins=pins)
        for plan in partitions(problem, evals=4):
            made += 1
            check_order(problem, plan.order.ops)
            assert plan.placement[problem.op_unit[0]] == pins.ops[0]
    assert made > 10


def test_there_is_no_partition_of_a_fixed_order_or_of_no_work():
    assert partitions(make_problem(chains(2, 5), machine_of("x", "x"), "eager")) == []
    assert partitions(make_problem(graph_of({"a": 0, "b": 0}), machine_of("x", "x"))) == []


def test_a_timetable_puts_an_op_with_slack_midway():
    edges = [("first", "long", 9), ("first", "short", 9), ("long", "last", 9), ("short", "last", 9)]
    graph = graph_of({"first": 2, "long": 10, "short": 2, "last": 2}, edges)
    scheduler = ListScheduler(make_problem(graph, machine_of("x", "x")))
    table = relaxed_timetable(scheduler, np.arange(2), np.arange(4))
    assert table.step_ms == 14
    assert dict(zip(graph.ops.names, table.middle_ms, strict=True)) == {
        "first": 1,
        "long": 7,
        "short": 7,
        "last": 13,
    }
