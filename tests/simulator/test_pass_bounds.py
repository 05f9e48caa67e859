"""The bounds for barriers, shared weights and offloading, against every plan of problems that they bind."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from placer.graph.builder import GraphBuilder, Kernel, PendingOp
from placer.graph.training import OPTIMIZERS, Backward, add_training_step
from placer.machine.devices import Device, Link, Speed
from placer.simulator.bounds import barriers, lower_bound_ms, offload, passes
from placer.simulator.problem import make_problem
from placer.simulator.simulator import Simulator
from tests.cases import graph_of, machine_of
from tests.random_cases import random_graph, random_machine, random_placements
from tests.simulator.test_bounds import every_plan, with_memory

SEEDS = 100
MODULES = ("", "a", "a.x", "a.y", "b.0", "b.0.x", "b.1", "b.1.x")


def network(rng, ops, weights, weight_bytes, trains, fan_in=(0, 1, 1, 1, 1, 1, 2)):
    """Ops that read recent tensors, and maybe a weight or a view of one. The last reads all that is left."""
    builder = GraphBuilder("network", "torch", returns_outputs=rng.random() < 0.5)
    live, unread, backwards = [builder.add_input("input", (), "float32", 10)], set(), {}
    shared = [
        builder.add_weight([f"a.w{index}"], (), "float32", weight_bytes, trainable=True)
        for index in range(weights)
    ]

    def add(name, reads, flops, module, **tensor):
        writes = [builder.add_tensor((), "float32", **tensor)]
        kernels = [Kernel("matmul", flops, 0, "float32")] * (flops > 0)
        op = builder.add_op(PendingOp(name, "op", reads=reads, writes=writes, kernels=kernels, module=module))
        backwards[op] = Backward(reads, kernels * int(rng.integers(1, 3)), reads[:1])
        return writes[0]

    for index, module in enumerate(sorted(rng.choice(MODULES, ops).tolist())):
        reads = rng.choice(live[-4:], rng.choice(fan_in)).tolist()
        reads = sorted({*reads, *unread}) if index == ops - 1 else reads
        if index == ops - 1 or rng.random() < 0.8:
            weight = shared[index % weights]
            if weights > 1 and rng.random() < 0.3:
                weight = add(f"view{index}", [weight], 0, module, size_bytes=weight_bytes, view_of=weight)
            reads.append(weight)
        size_bytes = int(rng.choice([1, 100, 500]))
        live.append(
            add(f"op{index}", reads, int(rng.choice([100, 500, 1000])), module, size_bytes=size_bytes)
        )
        unread = {*unread, live[-1]} - {*reads}
    builder.add_output(live[-1])
    if trains:
        add_training_step(builder, backwards, live[-1:], OPTIMIZERS["adam"] if rng.random() < 0.5 else None)
    return builder.build()


def machine(rng, kinds, flops_per_s, bytes_per_s):
    def device(plain):
        speed = flops_per_s / (rng.choice([2, 8]) if plain.is_cpu else rng.choice([1, 1, 1, 1.5]))
        return Device(plain.name, plain.name, 10**9, speed=Speed({"float32": speed}, 1e12, 0.0))

    plain = machine_of(*kinds)
    links = {
        pair: Link(
            bytes_per_s * rng.choice([1, 1, 2]), rng.choice([0, 0.01]), pageable_bytes_per_s=bytes_per_s
        )
        for pair in plain.links
    }
    return replace(plain, devices=tuple(map(device, plain.devices)), links=links)


def branching(rng):
    kinds = [("x", "x"), ("x", "x", "cpu"), ("x", "x", "x"), ("x", "cpu", "cpu")][rng.integers(4)]
    graph = network(rng, 11 if len(kinds) == 2 else 7, 1, 1, rng.random() < 0.6)
    return make_problem(graph, machine(rng, kinds, 1e5, 1e5), "eager")


def sharing(rng):
    kinds = [("x", "x"), ("x", "x", "cpu"), ("x", "x", "x")][rng.integers(3)]
    graph = network(rng, 7, 1, int(rng.choice([10_000, 20_000, 40_000])), rng.random() < 0.5, (0, 0, 0, 1))
    runtime = str(rng.choice(["ideal", "scheduled", "eager"]))
    return make_problem(graph, machine(rng, kinds, 1e5, 1e6), runtime, with_free_homes=True)


def offloading(rng):
    kinds = [("x", "cpu"), ("x", "cpu"), ("x", "x", "cpu"), ("x", "cpu", "cpu")][rng.integers(4)]
    count = 5 if len(kinds) == 2 else 3
    graph = network(rng, count + 1, count, 51_200, rng.random() < 0.2)
    roomy = machine(rng, kinds, rng.choice([3e7, 3e8]), rng.choice([3e7, 3e8]))
    sizes = [10**9 if kind == "cpu" else int(rng.choice([6e4, 1.2e5, 2e5, 1e9])) for kind in kinds]
    options = {"with_free_homes": True, "by_accelerate": rng.random() < 0.3}
    return make_problem(graph, with_memory(roomy, *sizes), "eager", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "module", "name", "nothing"),
    [
        (branching, barriers, "makespan_ms", 0.0),
        (sharing, passes, "_shared_weights", []),
        (offloading, offload, "host_ms", 0.0),
    ],
)
def test_a_bound_that_binds_is_never_above_the_optimum(case, module, name, nothing, monkeypatch):
    monkeypatch.setattr(passes, "SERIAL_SHARE", 1e9)
    binding = 0
    for seed in range(SEEDS):
        monkeypatch.setattr(barriers, "FRONT_POINTS", 2 if seed % 4 == 1 else 32)
        monkeypatch.setattr(barriers, "REACH", 2 if seed % 4 == 2 else 64)
        monkeypatch.setattr(barriers, "STATES_AT_ONCE", (30 if seed % 4 == 3 else 7000,))
        monkeypatch.setattr(barriers, "MOST_ENDS", 1 if seed % 5 == 0 else 8)
        problem = case(np.random.default_rng(seed))
        step_ms, overflow_bytes = every_plan(problem)
        bound_ms = lower_bound_ms(problem)
        assert bound_ms <= step_ms[overflow_bytes == 0].min() * (1 + 1e-6), seed
        with monkeypatch.context() as without:
            without.setattr(module, name, lambda *_, **__: nothing)
            binding += bound_ms > 1.01 * lower_bound_ms(problem)
    assert binding >= SEEDS / 10


@pytest.mark.slow
def test_a_larger_problem_with_one_placement_left_is_bounded_by_that_placement(monkeypatch):
    monkeypatch.setattr(passes, "SERIAL_SHARE", 1e9)
    ratios = []
    for seed in range(SEEDS):
        rng = np.random.default_rng(seed)
        monkeypatch.setattr(barriers, "REACH", 3 if seed % 3 == 0 else 64)
        monkeypatch.setattr(barriers, "STATES_AT_ONCE", (250,))
        monkeypatch.setattr(barriers, "MOST_ENDS", 2 if seed % 5 == 0 else 8)
        if seed % 2:
            graph, devices = random_graph(rng), random_machine(rng, int(rng.integers(2, 4)), (10**6, 10**7))
        else:
            rates = (1e9, 1e9) if seed % 8 == 0 else (1e5, 1e6)  # the first leave only the host's time
            graph, devices = network(rng, 20, 4, 9, seed % 4), machine(rng, ("x", "x", "cpu"), *rates)
        problem = make_problem(graph, devices, "eager", with_free_homes=True)
        placements, simulator = random_placements(rng, problem, 1), Simulator(problem)
        allowed = placements[0][:, None] == np.arange(problem.devices)
        time_ms = np.where(allowed[problem.op_unit], problem.time_ms, np.inf)
        bound_ms = lower_bound_ms(replace(problem, allowed=allowed, time_ms=time_ms))
        step_ms = simulator.score(simulator.lower(), placements).step_ms[0]
        assert bound_ms <= step_ms * (1 + 1e-5), seed
        ratios.append((bound_ms + 1e-12) / (step_ms + 1e-12))
    assert np.mean(ratios) > 0.6


def test_a_copy_under_eager_holds_up_both_of_its_devices():
    """Of three branches of 10 ms, one runs on another device. Both of its copies hold up the first."""
    edges = [edge for op in "abc" for edge in (("fork", op, 2, "x"), (op, "join", 2))]
    graph = graph_of({"fork": 0, "a": 10, "b": 10, "c": 10, "join": 0}, edges)
    problem = make_problem(graph, machine_of("x", "x"), "eager")
    assert barriers.makespan_ms(problem, np.arange(5), cpu_blocks=True) == pytest.approx(2 + 20 + 2)


@pytest.mark.parametrize("devices", [39, 200])
def test_barriers_on_many_devices_take_little_memory(devices):
    """On these machines, the most states that a few devices may have would take 1 GiB and 4 GiB."""
    edges = [edge for op in "abc" for edge in (("fork", op, 2), (op, "join", 2))]
    graph = graph_of({"fork": 0, "a": 10, "b": 10, "c": 10, "join": 0}, edges)
    problem = make_problem(graph, machine_of(*["x"] * devices), "eager")
    tracemalloc.start()
    try:
        bound_ms = barriers.makespan_ms(problem, np.arange(5), cpu_blocks=True)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert bound_ms <= 30
    assert peak_bytes < 200 * 2**20


def test_readers_away_from_their_weight_wait_for_its_copy():
    """Ten ops of 1 ms share a weight that takes 6 ms to copy, so 8 run at its home and 2 elsewhere."""
    builder = GraphBuilder("steps", "torch")
    weight = builder.add_weight(["weight"], (), "uint8", 6, trainable=False)
    results = [builder.add_tensor((), "uint8", 0) for _ in range(10)]
    for step, result in enumerate(results):
        builder.add_op(PendingOp(f"step{step}", "op", reads=[weight], writes=[result], time_ms={"x": 1}))
    builder.add_op(PendingOp("join", "op", reads=results, time_ms={"x": 1}))
    problem = make_problem(builder.build(), machine_of("x", "x"), "ideal", with_free_homes=True)
    assert lower_bound_ms(problem) == pytest.approx(8 + 1)


def test_the_host_issues_what_the_gpu_holds_and_runs_the_rest():
    """Of ten layers, two fit on the GPU. The others take 0.05 ms on the CPU, and far longer to fetch."""
    builder = GraphBuilder("layers", "torch")
    for layer in range(10):
        reads = [builder.add_weight([f"weight{layer}"], (), "uint8", 100, trainable=False)]
        builder.add_op(PendingOp(f"layer{layer}", "op", reads=reads, time_ms={"x": 1e-6, "cpu": 0.05}))
    small = with_memory(machine_of("x", "cpu"), 200, 10**6)
    problem = make_problem(builder.build(), small, "eager", with_free_homes=True, by_accelerate=True)
    assert lower_bound_ms(problem) == pytest.approx(2 * 0.025 + 8 * 0.05, rel=0.02)
