import math
import random
from typing import Any

import networkx as nx
import numpy as np
import pytest

from placer.errors import InputError
from placer.graph.builder import GraphBuilder, Kernel, PendingOp
from placer.graph.columns import ANY_KIND
from placer.graph.graph import Graph
from placer.graph.invariants import broken_invariant
from placer.graph.training import OPTIMIZERS, Backward, add_training_step
from placer.importers.networkx import from_networkx


def timed(nodes: Any, edges: Any = (), kind: Any = nx.DiGraph) -> Any:
    digraph = kind()
    digraph.add_nodes_from(nodes, time_ms=1)
    digraph.add_edges_from(edges)
    return digraph


def tensors_of(graph: Graph) -> list[tuple[str, list[str], int]]:
    """Each written tensor's writer, readers and size."""
    names = graph.ops.names
    return sorted(
        (names[writer], [names[op] for op in graph.readers[tensor]], int(graph.tensors.size_bytes[tensor]))
        for tensor, writer in zip(graph.writers.rows, graph.writers.values, strict=True)
    )


def test_nodes_that_are_in_order_stay_so() -> None:
    graph = from_networkx(timed([3, "a", (1, 2), 0], [(3, 0), (3, "a")]))
    assert graph.ops.names == ("3", "a", "(1, 2)", "0")
    assert (graph.source, graph.returns_outputs) == ("networkx", False)


def test_nodes_that_are_out_of_order_wait_only_for_their_sources() -> None:
    assert from_networkx(timed("abcd", ["ca"])).ops.names == ("b", "c", "a", "d")


def test_edges_with_an_equal_label_carry_one_tensor_and_others_their_own() -> None:
    shared = {"bytes": 8, "tensor": 0}
    edges = [("a", "b", shared), ("a", "c", shared), ("a", "d", {"bytes": 8}), ("a", "e"), ("b", "c", shared)]
    assert tensors_of(from_networkx(timed("abcde", edges))) == [
        ("a", ["b", "c"], 8),
        ("a", ["d"], 8),
        ("a", ["e"], 0),
        ("b", ["c"], 8),
    ]


def test_nodes_with_equal_hashes_keep_their_own_edges() -> None:
    assert hash(-1) == hash(-2)
    graph = from_networkx(timed([-1, -2, 0], [(0, -2, {"bytes": 1}), (-2, -1, {"bytes": 2})]))
    assert tensors_of(graph) == [("-2", ["-1"], 2), ("0", ["-2"], 1)]


def test_parallel_edges_are_separate_tensors() -> None:
    digraph = timed("ab", [("a", "b", {"bytes": 1}), ("a", "b", {"bytes": np.float32(2)})], nx.MultiDiGraph)
    graph = from_networkx(digraph)
    assert tensors_of(graph) == [("a", ["b"], 1), ("a", ["b"], 2)]
    assert graph.to_networkx().is_multigraph()


def test_times_are_held_by_kind() -> None:
    graph = from_networkx(timed([("a", {"time_ms": 2.5}), ("b", {"time_ms": {"fpga": 0, "cpu": 7}})]))
    np.testing.assert_equal(
        dict(graph.ops.time_ms), {ANY_KIND: [2.5, np.nan], "fpga": [np.nan, 0], "cpu": [np.nan, 7]}
    )


def test_a_weight_is_named_as_its_op_and_stays_with_it() -> None:
    graph = from_networkx(timed(["a", ("b", {"weight_bytes": 1e9, "kind": "conv", "module": "stem"})]))
    assert (graph.weights.names, graph.weight_bytes) == ((("b",),), 10**9)
    assert graph.readers[graph.weights.tensor[0]].tolist() == [1]
    assert graph.weights.colocation[0] == graph.ops.colocation[1] != graph.ops.colocation[0]
    assert (graph.ops.kinds[1], graph.ops.modules) == ("conv", ("", "stem"))


def test_equal_colocate_values_share_a_label_and_missing_ones_do_not() -> None:
    groups = [0, "x", None, 0, None, math.nan, math.nan, "x"]
    graph = from_networkx(timed((index, {"colocate": group}) for index, group in enumerate(groups)))
    assert graph.ops.colocation.tolist() == [0, 1, 2, 0, 3, 4, 5, 1]


def test_a_long_chain_in_reverse_needs_no_recursion() -> None:
    graph = from_networkx(timed(range(5000), [(node + 1, node) for node in range(4999)]))
    assert graph.ops.names == tuple(map(str, range(4999, -1, -1)))


@pytest.mark.parametrize(
    ("digraph", "message"),
    [
        ({"a": "b"}, "Expected a networkx DiGraph or MultiDiGraph, not dict"),
        (nx.path_graph(2), "undirected"),
        (nx.DiGraph(), "no nodes"),
        (timed("zabcd", ["ab", "bc", "ca", "da", "cz"]), "cycle through 'c', 'a', 'b'. Remove"),
        (timed("a", ["aa"]), "cycle through 'a'"),
        (timed([1, "1"]), "Nodes 1 and '1' would both be the op '1'"),
        (timed("a", ["ab"]), "Node 'b' has no time_ms. Set"),
        (timed([], ["ab"]).subgraph("a"), "Node 'a' has no time_ms"),
        (timed([("a", {"time_ms": {}})]), "Node 'a' has no time_ms"),
        (timed([("a", {"colocate": [1]})]), r"Node 'a' has colocate = \[1\]"),
        (timed([("a", {"weight_bytes": 1e30})]), "above the limit"),
        (
            timed("abc", [("a", "b", {"bytes": 1, "tensor": "t"}), ("a", "c", {"bytes": 2, "tensor": "t"})]),
            "Edge 'a' -> 'c' gives tensor 't' 2 bytes, and an earlier edge gives it 1",
        ),
    ],
)
def test_a_bad_graph_is_refused_with_the_cause(digraph: Any, message: str) -> None:
    with pytest.raises(InputError, match=message):
        from_networkx(digraph)


@pytest.mark.parametrize("value", [-1, math.nan, math.inf, "3", True, [1], pytest.param(10**400, id="huge")])
def test_a_bad_number_is_refused_wherever_it_is(value: Any) -> None:
    for digraph, message in [
        (timed([("a", {"time_ms": value})]), "Node 'a' has time_ms ="),
        (timed([("a", {"time_ms": {"t4": value}})]), r"Node 'a' has time_ms\['t4'\] ="),
        (timed([("a", {"weight_bytes": value})]), "Node 'a' has weight_bytes ="),
        (timed("ab", [("a", "b", {"bytes": value})]), "Edge 'a' -> 'b' has bytes ="),
    ]:
        with pytest.raises(InputError, match=message):
            from_networkx(digraph)


@pytest.mark.parametrize("seed", range(10))
def test_a_round_trip_loses_nothing(seed: int) -> None:
    choose = random.Random(seed)
    digraph: Any = nx.MultiDiGraph(name="random") if seed % 2 else nx.DiGraph(name="random")
    for node in choose.sample(range(20), 20):
        time_ms = choose.choice([choose.random(), {"cpu": choose.random()}, {"cpu": 1.0, ANY_KIND: 2.0}])
        digraph.add_node(node, time_ms=time_ms, weight_bytes=choose.choice([0, 64]))
        digraph.nodes[node]["colocate"] = choose.choice([None, None, "x", "y"])
    for _ in range(60):
        label = choose.choice([None, 1, 2])
        digraph.add_edge(
            *sorted(choose.sample(range(20), 2)), tensor=label, bytes=label or choose.randrange(9)
        )
    graph = from_networkx(digraph)
    exported = graph.to_networkx()
    again = from_networkx(exported)
    assert broken_invariant(graph) is None
    for node, attributes in digraph.nodes(data=True):
        for key in ("time_ms", "weight_bytes"):
            assert exported.nodes[str(node)][key] == attributes[key]
    assert set(exported.edges()) == {(str(writer), str(reader)) for writer, reader in digraph.edges()}
    assert (again.name, again.ops.names) == ("random", graph.ops.names)
    assert tensors_of(again) == tensors_of(graph)
    assert again.ops.colocation.tolist() == graph.ops.colocation.tolist()


def test_a_training_step_exports_as_a_dag_with_each_weight_once() -> None:
    builder = GraphBuilder("tied", "torch")
    weight = builder.add_weight(["w"], (25,), "float32", 100, trainable=True)
    builder.add_weight(["unused"], (1,), "float32", 4, trainable=False)
    hidden, loss = builder.add_tensor((2,), "float32", 8), builder.add_tensor((), "float32", 4)
    builder.add_op(PendingOp("seed", "manual_seed"))
    builder.add_op(
        PendingOp("a", "linear", "net", [weight], [hidden], [Kernel("matmul", 50, 108, "float32")])
    )
    builder.add_op(PendingOp("b", "linear", "net", [hidden, weight], [loss], after=[0, 1]))
    add_training_step(
        builder, {1: Backward([weight]), 2: Backward([hidden, weight])}, [loss], OPTIMIZERS["sgd"]
    )
    digraph = builder.build().to_networkx()
    assert type(digraph) is nx.DiGraph
    assert set(digraph.edges(data="bytes")) == {
        ("seed", "b", 0),
        ("a", "b", 8),
        ("b", "b.backward", 0),
        ("a", "a.backward", 0),
        ("b.backward", "a.backward", 8),
        ("b.backward", "w.update", 100),
        ("a.backward", "w.update", 100),
    }
    assert [size for _, size in digraph.nodes(data="weight_bytes")] == [4, 100, 0, 0, 0, 0]
    assert digraph.nodes["a"] == {
        "kind": "linear",
        "module": "net",
        "flops": 50,
        "bytes_moved": 108,
        "weight_bytes": 100,
        "colocate": digraph.nodes["a.backward"]["colocate"],
    }


def test_a_view_of_a_multigraph_has_only_the_edges_that_it_shows():
    digraph = nx.MultiDiGraph([("a", "b"), ("a", "c"), ("b", "c"), ("b", "c")])
    nx.set_node_attributes(digraph, 1, "time_ms")
    graph = from_networkx(digraph.edge_subgraph([("a", "b", 0), ("b", "c", 1)]))
    assert [graph.ops.reads[op].tolist() for op in range(3)] == [[], [0], [1]]
