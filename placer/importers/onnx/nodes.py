"""A model's nodes, sorted and uniquely named. A *body* is the subgraph of an If, a Loop or a Scan."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, helper

from placer.errors import InputError, did_you_mean, some_of
from placer.graph.columns import Ragged
from placer.graph.order import topological_order
from placer.importers.onnx.functions import Callers, Inliner
from placer.importers.onnx.values import Value
from placer.limits import MAX_BODY_DEPTH

MICROSOFT = "com.microsoft."
BRANCHES = ("then", "else")


@dataclass(eq=False, slots=True)
class Node:
    proto: NodeProto
    name: str  # unique within its graph
    number: int  # unique within the model
    kind: str  # the op type, led by its domain unless that is the standard one
    inputs: list[str]  # "" stands for an optional one that is left out
    outputs: list[str]
    bodies: "dict[str, Block]"  # by attribute
    captures: list[str]  # values of enclosing graphs that its bodies read
    op_name: str = ""  # unique among the nodes of the main graph and of its Ifs
    # For an If, by output: a synthetic node that takes that output from the branch that ran.
    merges: "dict[int, Node]" = field(default_factory=dict)

    def branch(self, side: str) -> "Block":
        return self.bodies[f"{side}_branch"]

    def attribute(self, name: str, default: Any = None) -> Any:
        for attribute in self.proto.attribute:
            if attribute.name == name:
                return helper.get_attribute_value(attribute)
        return default


@dataclass(frozen=True)
class Block:
    """The main graph, or the body of an If, a Loop or a Scan."""

    proto: GraphProto
    nodes: list[Node]
    captures: list[str]


@dataclass(eq=False, slots=True)
class Call:
    """A node with the values that it reads and writes on one path."""

    node: Node
    inputs: list[Value | None]
    outputs: list[Value]  # one for each of the node's, left out or not
    captured: Sequence[Value] = ()  # what its bodies read from outside, and the weights inside them
    bodies: "Sequence[list[Call]]" = ()  # those that may run; one of them does, `repeats` times
    repeats: int = 1
    branches: "Sequence[list[Call]]" = ()  # both of an If's, whether or not they may run
    guards: "tuple[Call, ...]" = ()  # the inlined Ifs that it is inside, outermost first
    routes: bool = False  # an inlined If or one of its merges, which computes nothing

    @property
    def kind(self) -> str:
        return self.node.kind

    @property
    def operands(self) -> list[Value]:
        return [value for value in (*self.inputs, *self.captured) if value is not None]

    @property
    def results(self) -> list[Value]:
        return [value for value in self.outputs if value.name]

    def optional(self, slot: int) -> Value | None:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def input(self, slot: int) -> Value:
        value = self.inputs[slot]
        if value is None:
            raise IndexError(f"{self.node.name} lacks input {slot}")
        return value


MALFORMED = (LookupError, ValueError, TypeError, ArithmeticError)
"""What a rule raises on a node whose inputs or attributes are not as its operator demands."""


def main_block(model: ModelProto) -> Block:
    _check_text(model)
    numbers = count()
    block = _block(model.graph, Inliner(model), (), numbers, 0)
    if block.captures:
        missing = block.captures[0]
        reader = next(
            (f"node {node.name!r}" for node in block.nodes if missing in (*node.inputs, *node.captures)),
            "graph's output",
        )
        known = [*stored_names(model.graph), *(info.name for info in model.graph.input)]
        known += [name for node in block.nodes for name in node.outputs]
        raise InputError(
            f"The {reader} needs {missing!r}, which is not an input, a weight or any node's output."
            f"{did_you_mean(missing, known)} Export the model again."
        )
    _name_ops(block, numbers)
    return block


def _name_ops(block: Block, numbers: Iterator[int]) -> None:
    """Name what lies in an If after it, as in `pick/then/MatMul_0` and `pick/outputs/0`."""
    level = [(node.name, node) for node in block.nodes]
    named: list[str] = []
    while level:
        wanted = [*named, *(name for name, _ in level)]
        names = unique_names(wanted, wanted)[len(named) :]
        named += names
        nodes, level = [node for _, node in level], []
        for name, node in zip(names, nodes, strict=True):
            node.op_name = name
            if not _is_sound_if(node):
                continue
            for side in BRANCHES:
                level += [(f"{name}/{side}/{it.name.lstrip('/')}", it) for it in node.branch(side).nodes]
            for slot, output in enumerate(node.outputs):
                if output:
                    proto = NodeProto(op_type="Identity")
                    node.merges[slot] = Node(proto, "", next(numbers), "Identity", [], [output], {}, [])
                    level.append((f"{name}/outputs/{slot}", node.merges[slot]))


def _is_sound_if(node: Node) -> bool:
    return (
        node.kind == "If"
        and list(map(bool, node.inputs)) == [True]
        and node.bodies.keys() == {f"{side}_branch" for side in BRANCHES}
        and all(
            len(body.proto.output) == len(node.outputs) and not body.proto.input
            for body in node.bodies.values()
        )
    )


def _check_text(model: ModelProto) -> None:
    """protobuf hands back a damaged name as bytes, where it might have refused the file."""
    texts = [model.graph.name, *opset_versions(model)]
    texts += [name for function in model.functions for name in (*function.input, *function.output)]
    graphs, nodes = [model.graph], [node for function in model.functions for node in function.node]
    depths = count()
    while graphs or nodes:
        _check_depth(next(depths))
        for graph in graphs:
            texts += [*stored_names(graph), *(info.name for info in (*graph.input, *graph.output))]
            nodes += graph.node
        graphs = [each.g for node in nodes for each in node.attribute if each.type == AttributeProto.GRAPH]
        for node in nodes:
            texts += (node.name, node.op_type, node.domain, *node.input, *node.output)
            texts += [entry.value for entry in node.metadata_props]
        nodes = []
    for text in texts:
        if not isinstance(text, str):
            raise InputError(
                f"The model is damaged: the name {text!r} is not text. Download or export it again."
            )


def _check_depth(depth: int) -> None:
    if depth > MAX_BODY_DEPTH:
        raise InputError(
            f"The model nests If, Loop or Scan bodies more than {MAX_BODY_DEPTH} deep, which is the limit. "
            "Export it with flatter control flow."
        )


def opset_versions(model: ModelProto) -> dict[str, int]:
    imports = [
        *(opset for function in model.functions for opset in function.opset_import),
        *model.opset_import,
    ]
    return {"": 1} | {standard_domain(opset.domain): opset.version for opset in imports}


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def stored_names(graph: GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {
        sparse.values.name for sparse in graph.sparse_initializer
    }


def unique_names(wanted: Sequence[str], made_up: Sequence[str]) -> list[str]:
    """`wanted`, with blanks filled from `made_up`, and a suffix such as `#2` on names already taken."""
    taken = set(wanted)
    uses: Counter[str] = Counter()
    names = []
    for given, fallback in zip(wanted, made_up, strict=True):
        name = stem = given or fallback
        uses[given] += 1
        if not given or uses[given] > 1:
            copy = uses[given] if given else 2
            while name in taken:
                name, copy = f"{stem}#{copy}", copy + 1
            taken.add(name)
        names.append(name)
    return names


def _block(
    graph: GraphProto, inliner: Inliner, callers: Callers, numbers: Iterator[int], depth: int
) -> Block:
    _check_depth(depth)
    inlined = inliner.inlined(graph.node, callers)
    names = unique_names(
        [proto.name for proto, _ in inlined],
        [f"{proto.op_type}_{index}" for index, (proto, _) in enumerate(inlined)],
    )
    nodes = []
    for name, (proto, inside) in zip(names, inlined, strict=True):
        bodies = {
            attribute.name: _block(attribute.g, inliner, inside, numbers, depth + 1)
            for attribute in proto.attribute
            if attribute.type == AttributeProto.GRAPH
        }
        captures = list(dict.fromkeys(value for body in bodies.values() for value in body.captures))
        kind = f"{proto.domain}.{proto.op_type}" if standard_domain(proto.domain) else proto.op_type
        nodes.append(
            Node(proto, name, next(numbers), kind, proto.input[:], proto.output[:], bodies, captures)
        )
    writers = _writers(nodes)
    local = {*stored_names(graph), *(info.name for info in graph.input), *writers}
    read = [name for node in nodes for name in (*node.inputs, *node.captures) if name]
    read += [info.name for info in graph.output]
    return Block(graph, _sorted(nodes, writers), [name for name in dict.fromkeys(read) if name not in local])


def _writers(nodes: Sequence[Node]) -> dict[str, int]:
    writers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if writers.setdefault(name, index) != index:
                raise InputError(
                    f"The nodes {nodes[writers[name]].name!r} and {node.name!r} both write {name!r}, "
                    "which ONNX forbids. Rename one output, or export the model again."
                )
    return writers


def _sorted(nodes: list[Node], writers: dict[str, int]) -> list[Node]:
    read = [{writers[it] for it in (*node.inputs, *node.captures) if it in writers} for node in nodes]
    order, cycle = topological_order(Ragged.of(list(map(sorted, read))))
    if cycle:
        names = some_of(nodes[index].name for index in reversed(cycle))
        raise InputError(
            f"The graph has a cycle through the nodes {names}, so none of them can run first. "
            "Remove one of their edges, or express the repetition with a Loop node."
        )
    return [nodes[index] for index in order]
