"""Graphs from networkx, where a node is an op and an edge carries a tensor.

These can have millions of edges, so each attribute is read into a column, and no `GraphBuilder` is used.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from placer.errors import InputError, some_of
from placer.graph.builder import check_limits, kernel_columns
from placer.graph.columns import (
    ANY_KIND,
    Floats,
    Ints,
    Ops,
    Phase,
    Ragged,
    Role,
    Tensors,
    Weights,
    floats,
    ints,
)
from placer.graph.graph import Graph
from placer.graph.order import topological_order
from placer.graph.sets import numbered
from placer.limits import MAX_TENSOR_BYTES, MAX_TIME_MS, check_op_count

Attributes = Mapping[str, Any]


class _Table(NamedTuple):
    """The nodes or the edges, in networkx's order."""

    rows: list[Attributes]
    title: Callable[[int], str]  # of a row, for errors


def from_networkx(digraph: "nx.DiGraph[Any]") -> Graph:
    """The graph of a `DiGraph` or `MultiDiGraph`, with `str(node)` as each op's name.

    Nodes have `time_ms` (a number, or `{device kind: ms}`, where a missing kind cannot run the op), and
    may have `weight_bytes` (held on the op's device), `colocate` (equal values share a device), `kind`
    and `module`. Edges may have `bytes`, and `tensor`: an op's edges with an equal value carry one
    tensor, and otherwise each edge has its own.
    """
    _check_type(digraph)
    check_op_count(len(digraph))
    names, count = _names(digraph), len(digraph)
    nodes = _Table([it for _, it in digraph.nodes(data=True)], lambda at: f"Node {names[at]!r}")
    sources, targets, edges = _edges(digraph, names)
    order = _sorted(Ragged.grouped(targets, sources, count), names)
    op_of = np.argsort(order)

    def by_op(column: list[str]) -> tuple[str, ...]:
        return tuple(np.array(column, object)[order])

    # A tensor is known by its first edge, or by its weight's place after the edges.
    edge_bytes, weight_bytes = _sizes(edges, "bytes"), _sizes(nodes, "weight_bytes")[order]
    owners = np.flatnonzero(weight_bytes)
    first = np.append(_first_edges(edges, sources, edge_bytes), len(sources) + np.arange(len(owners)))
    maker, reader = np.append(op_of[sources], owners), np.append(op_of[targets], owners)
    uses = np.argsort(maker, kind="stable")
    tensors = uses[first[uses] == uses]
    tensor_of = np.empty_like(first)
    tensor_of[tensors] = np.arange(len(tensors))
    uses = uses[_first_equal(reader[uses] * len(first) + first[uses]) == np.arange(len(uses))]
    reads = Ragged.grouped(reader[uses], tensor_of[first[uses]], count)
    size_bytes, is_weight = np.append(edge_bytes, weight_bytes[owners])[tensors], tensors >= len(sources)

    name, op_names = str(digraph.name or "graph"), by_op(names)
    modules = by_op([str(it.get("module") or "") for it in nodes.rows])
    check_limits(name, modules, size_bytes.tolist())
    colocation = np.unique(_first_equal(_labels(nodes, "colocate")[order]), return_inverse=True)[1]
    return Graph(
        name=name,
        source="networkx",
        ops=Ops(
            names=op_names,
            kinds=by_op([str(it.get("kind") or "op") for it in nodes.rows]),
            modules=modules,
            phase=np.zeros(count, np.int64),
            stage=np.zeros(count, np.int64),
            forward=np.full(count, -1),
            colocation=colocation,
            reads=reads,
            read_bytes=size_bytes[reads.values],
            writes=Ragged.grouped(maker[tensors[~is_weight]], np.flatnonzero(~is_weight), count),
            after=Ragged(np.zeros(count + 1, np.int64), ints([])),
            workspace_bytes=np.zeros(count, np.int64),
            cpu_workspace_bytes=np.zeros(count, np.int64),
            time_ms=_times(nodes, op_of),
        ),
        kernels=kernel_columns([]),
        tensors=Tensors(
            role=np.where(is_weight, Role.WEIGHT, Role.ACTIVATION),
            size_bytes=size_bytes,
            cpu_bytes=size_bytes.copy(),
            base=np.arange(len(tensors)),
            shapes=Ragged(np.arange(len(tensors) + 1), size_bytes.copy()),
            dtypes=("uint8",) * len(tensors),
            held_until=np.full(len(tensors), -1),
        ),
        weights=Weights(
            names=tuple((op_names[op],) for op in owners.tolist()),
            modules=tuple(modules[op] for op in owners.tolist()),
            tensor=np.flatnonzero(is_weight),
            gradient=np.full(len(owners), -1),
            state_bytes=np.zeros(len(owners), np.int64),
            colocation=colocation[owners],
        ),
        inputs={},
        outputs=ints([]),
        returns_outputs=False,
        phases=(Phase("step", 1),),
    )


def _check_type(digraph: object) -> None:
    if not isinstance(digraph, nx.Graph):
        raise InputError(f"Expected a networkx DiGraph or MultiDiGraph, not {type(digraph).__name__}.")
    if not digraph.is_directed():
        raise InputError(
            "The graph is undirected, so nothing says which op comes first. "
            "Use a DiGraph, with each edge from the op that writes a tensor to one that reads it."
        )
    if len(digraph) == 0:
        raise InputError("The graph has no nodes, so there is nothing to place. Add a node for each op.")


def _names(digraph: "nx.DiGraph[Any]") -> list[str]:
    names = list(map(str, digraph))
    if len(set(names)) < len(names):
        nodes: dict[str, Hashable] = {}
        for name, node in zip(names, digraph, strict=True):
            if nodes.setdefault(name, node) is not node:
                raise InputError(
                    f"Nodes {nodes[name]!r} and {node!r} would both be the op {name!r}. "
                    "Rename one with networkx.relabel_nodes."
                )
    return names


def _edges(digraph: Any, names: Sequence[str]) -> tuple[Ints, Ints, _Table]:
    """Each edge's source and target, as places among the nodes, and its attributes."""
    # The `len` of a multigraph's view counts the neighbours whose edges it hides.
    by_writer = [it if isinstance(it, dict) else dict(it) for _, it in digraph.adjacency()]
    ends = _places(digraph, chain((node for node, _ in digraph.adjacency()), chain.from_iterable(by_writer)))
    sources, targets = np.repeat(ends[: len(names)], ints(map(len, by_writer))), ends[len(names) :]
    rows = [it for readers in by_writer for it in readers.values()]
    if digraph.is_multigraph():
        counts = ints(map(len, rows))
        sources, targets = np.repeat(sources, counts), np.repeat(targets, counts)
        rows = [it for parallel in rows for it in parallel.values()]
    return sources, targets, _Table(rows, lambda at: f"Edge {names[sources[at]]!r} -> {names[targets[at]]!r}")


def _places(nodes: Collection[Hashable], wanted: Iterable[Hashable]) -> Ints:
    """Where each wanted node is. Sorting hashes is quicker than a dict that outgrows the CPU's cache."""
    hashes = ints(map(hash, nodes))
    by_hash = np.argsort(hashes)
    if not np.diff(hashes[by_hash]).all():
        return ints(map({node: at for at, node in enumerate(nodes)}.__getitem__, wanted))
    return by_hash[
        np.unique(np.append(hashes, ints(map(hash, wanted))), return_inverse=True)[1][len(nodes) :]
    ]


def _sorted(sources: Ragged, names: Sequence[str]) -> Ints:
    order, cycle = topological_order(sources)
    if cycle:
        listed = some_of(repr(names[index]) for index in (cycle[0], *reversed(cycle[1:])))
        raise InputError(
            f"The graph has a cycle through {listed}. Remove one of its edges, or unroll the loop."
        )
    return ints(order)


def _first_edges(edges: _Table, sources: Ints, size_bytes: Ints) -> Ints:
    """For each edge, the first that carries its tensor."""
    first = _first_equal(sources * len(sources) + _labels(edges, "tensor"))
    for at in np.flatnonzero(size_bytes != size_bytes[first]).tolist():
        raise InputError(
            f"{edges.title(at)} gives tensor {edges.rows[at]['tensor']!r} {size_bytes[at]} bytes, and an "
            f"earlier edge gives it {size_bytes[first[at]]}. Give them equal `bytes`, or another `tensor`."
        )
    return first


def _first_equal(keys: Ints) -> Ints:
    """For each key, the place where it first appears."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


def _times(nodes: _Table, op_of: Ints) -> dict[str, Floats]:
    """By device kind, in the order that the ops first name them."""
    keys: list[Any] = []
    values: list[Any] = []
    counts = []
    for at, attributes in enumerate(nodes.rows):
        times = attributes.get("time_ms")
        by_kind = times if isinstance(times, (dict, Mapping)) else {ANY_KIND: times}
        if times is None or not by_kind:
            others = f" (it has {some_of(map(str, attributes))})" if attributes and times is None else ""
            raise InputError(
                f"{nodes.title(at)} has no time_ms{others}. Set time_ms to a number, or to "
                "{device kind: ms}."
            )
        keys += by_kind
        values += by_kind.values()
        counts.append(len(by_kind))
    node, time_ms = np.repeat(np.arange(len(counts)), counts), floats(map(_number, values))
    for at in np.flatnonzero(~((time_ms >= 0) & (time_ms <= MAX_TIME_MS))).tolist():
        key, remedy = "time_ms", ""
        if isinstance(nodes.rows[node[at]]["time_ms"], Mapping):
            key, remedy = f"time_ms[{keys[at]!r}]", ", and leave out a kind that cannot run the op"
        raise _out_of_range(nodes.title(node[at]), key, values[at], f"{MAX_TIME_MS:g} ms", remedy)
    kinds, kind = numbered(list(map(str, keys)))
    table = np.full((len(kinds), len(op_of)), np.nan)
    table[kind, op_of[node]] = time_ms
    named = kind[np.argsort(op_of[node], kind="stable")]
    return {kinds[row]: table[row] for row in dict.fromkeys(named.tolist())}


def _sizes(table: _Table, key: str) -> Ints:
    sizes = floats(_number(it.get(key, 0)) for it in table.rows)
    for at in np.flatnonzero(~((sizes >= 0) & (sizes <= MAX_TENSOR_BYTES))).tolist():
        raise _out_of_range(table.title(at), key, table.rows[at][key], "1 PiB")
    return np.rint(sizes).astype(np.int64)


def _number(value: object) -> float:
    """NaN for what is no number."""
    try:
        return float(value) if isinstance(value, (float, int, Real)) and type(value) is not bool else math.nan
    except OverflowError:
        return math.inf


def _out_of_range(owner: str, key: str, value: object, limit: str, remedy: str = "") -> InputError:
    if 0 <= _number(value) < math.inf:
        return InputError(
            f"{owner} has {key} = {value!r}, above the limit of {limit}. Check the unit{remedy}."
        )
    return InputError(f"{owner} has {key} = {value!r}. Give a finite number, zero or more{remedy}.")


def _labels(table: _Table, key: str) -> Ints:
    """For each row, the first with an equal label. A row without one has itself."""
    first: dict[Hashable, int] = {}
    found = []
    for at, attributes in enumerate(table.rows):
        label = attributes.get(key)
        try:
            # pandas fills the gaps of a column with NaN.
            is_missing = label is None or (isinstance(label, float) and math.isnan(label))
            found.append(at if is_missing else first.setdefault(label, at))
        except TypeError:
            raise InputError(
                f"{table.title(at)} has {key} = {label!r}. Use a string, a number or a tuple."
            ) from None
    return ints(found)
