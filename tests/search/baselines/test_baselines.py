from dataclasses import replace

import numpy as np
import pytest

import placer
from placer.search.baselines import random as random_module
from placer.search.list_scheduling import ListScheduler
from placer.simulator.problem import check_order, make_problem
from tests.cases import graph_of, machine_of
from tests.random_cases import random_graph, random_machine, random_order, random_placements

# The example of Topcuoglu, Hariri and Wu (2002): each task's time on three processors, and the edges' costs.
HEFT_TIMES = [
    (14, 16, 9), (13, 19, 18), (11, 13, 19), (13, 8, 17), (12, 13, 10),
    (13, 16, 9), (7, 15, 11), (5, 11, 14), (18, 12, 20), (21, 7, 16),
]  # fmt: skip
HEFT_EDGES = [
    (1, 2, 18), (1, 3, 12), (1, 4, 9), (1, 5, 11), (1, 6, 14), (2, 8, 19), (2, 9, 16), (3, 7, 23),
    (4, 8, 27), (4, 9, 23), (5, 9, 13), (6, 8, 15), (7, 10, 17), (8, 10, 11), (9, 10, 13),
]  # fmt: skip


def test_heft_gives_its_papers_schedule_length_and_the_learner_the_optimum():
    times_ms = {task: dict(zip("pqr", row, strict=True)) for task, row in enumerate(HEFT_TIMES, 1)}
    graph, machine = graph_of(times_ms, HEFT_EDGES), machine_of("p", "q", "r")
    assert placer.place(graph, machine, method="heft").step_ms == 80
    assert placer.place(graph, machine, evals=30_000).step_ms == 73


def test_heft_inserts_an_op_into_an_earlier_gap():
    graph = graph_of({"a": {"x": 5}, "b": {"y": 5}, "short": {"y": 4}}, [("a", "b", 0)])
    plan = placer.place(graph, machine_of("x", "y"), method="heft")
    assert (plan.step_ms, plan.order[-1]) == (10, "b")


def test_heft_passes_over_a_device_with_no_room_for_the_weights():
    graph = graph_of({"a": 1, "b": 1}, [("a", "b", 1)], weight_bytes={"a": 60, "b": 60})
    assert placer.place(graph, machine_of("x", "x", memory_bytes=100), method="heft").step_ms == 3


def test_single_takes_the_fastest_device_that_fits():
    machine = placer.Machine.load("rtx4090:1GiB + t4 + cpu")
    times_ms = {"a": {"rtx4090": 1, "t4": 5, "cpu": 50}}
    assert placer.place(graph_of(times_ms), machine, method="single").devices == {"a": "cuda:0"}
    heavy = graph_of(times_ms, weight_bytes={"a": 2**31})
    assert placer.place(heavy, machine, method="single").devices == {"a": "cuda:1"}


def test_random_draws_each_allowed_device_equally_often_and_units_independently():
    columns = np.empty((2, 60_000), np.uint8)
    keys = np.random.default_rng(0).integers(2**32, size=2, dtype=np.uint32)
    random_module._draw(np.array([0, 3, 5]), np.array([0, 1, 2, 1, 4]), keys, 0, columns)
    pairs, counts = np.unique(columns, axis=1, return_counts=True)
    assert pairs.T.tolist() == [[0, 1], [0, 4], [1, 1], [1, 4], [2, 1], [2, 4]]
    assert counts == pytest.approx(10_000, rel=0.04)


def test_random_gives_one_plan_whatever_the_size_of_its_batches(monkeypatch):
    graph = graph_of({op: 1 + op % 7 for op in range(60)})
    machine = machine_of("x", "x", "x", "x", "x")
    large = placer.place(graph, machine, method="random", evals=1000)
    monkeypatch.setattr(random_module, "CONFIG", replace(random_module.CONFIG, bytes_per_batch=1))
    assert placer.place(graph, machine, method="random", evals=1000).devices == large.devices


@pytest.mark.parametrize("backwards", [False, True])
def test_list_scheduling_gives_valid_orders_and_keeps_given_devices(backwards):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        problem = make_problem(random_graph(rng), random_machine(rng), "scheduled")
        given = random_placements(rng, problem, 1)[0] if seed % 2 else None
        schedule = ListScheduler(problem).schedule(random_order(rng, problem), given, backwards=backwards)
        check_order(problem, schedule.order)
        assert schedule.placement.max() < problem.devices
        assert given is None or (schedule.placement == given).all()


def test_with_the_host_an_op_that_is_issued_late_cannot_fill_an_early_gap():
    graph = graph_of({"a": {"x": 5}, "b": {"y": 5}, "short": {"y": 4}}, [("a", "b", 0)])
    problem = replace(make_problem(graph, machine_of("x", "y"), "scheduled"), issue_ms=np.ones(3))
    order = np.array([graph.ops.names.index(name) for name in ("a", "b", "short")])
    # Issued after 3 ms, `short` would end at 7, and `b` starts at 6.
    for with_host, last in ((False, "b"), (True, "short")):
        assert graph.ops.names[ListScheduler(problem).schedule(order, with_host=with_host).order[-1]] == last
