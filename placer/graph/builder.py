"""How an importer makes a `Graph`: add tensors and ops in an order that can run, then call `build`.

A *tensor* is a block of data. It is an input, a *weight* (a parameter or buffer, stored on one device, its
"home"), or an op's result. An *op* is what gets placed: it reads and writes tensors on one device. Its time
is estimated from its *kernels*, the launches that it makes there. Sizes are in bytes, and times in ms.

    builder = GraphBuilder("tiny", source="my_format")
    x = builder.add_input("x", (8, 64), "float32", 2048)
    w = builder.add_weight(["fc.weight"], (32, 64), "float32", 8192, trainable=True, module="fc")
    y = builder.add_tensor((8, 32), "float32", 1024)
    matmul = Kernel("matmul", 2 * 8 * 32 * 64, 2048 + 8192 + 1024, "float32", dims=(1, 8, 32, 64))
    builder.add_op(PendingOp("fc/linear", "linear", "fc", reads=[x, w], writes=[y], kernels=[matmul]))
    builder.add_output(y)
    graph = builder.build()

`training.add_training_step` adds a backward pass. `build` does not check the wiring, so test that
`invariants.broken_invariant(graph)` is None.
"""

import gc
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from placer.errors import InputError
from placer.graph.columns import (
    Ints,
    Kernels,
    Only,
    Ops,
    Phase,
    Ragged,
    Role,
    Stage,
    Tensors,
    Weights,
    floats,
    ints,
)
from placer.graph.graph import Graph
from placer.graph.sets import connected_sets
from placer.limits import MAX_MEMORY_BYTES, MAX_TENSOR_BYTES, check_module_depth, check_op_count

Family = Literal[
    "matmul",
    "conv",
    "attention",
    "norm",
    "softmax",
    "elementwise",
    "reduction",
    "embedding",
    "copy",
    "unknown",
]


class Kernel(NamedTuple):
    """One launch on a device, with the bytes that it reads plus those that it writes.

    `family` picks the cost formula. "matmul", "conv" and "attention" count `flops` (a multiply-add is two).
    The others, listed in `Family`, give 0 and are timed by memory traffic; "unknown" marks a guess.
    `dims` is (batch, m, n, k) for a matmul and for a convolution seen as one (groups are the batch),
    (batch × heads, queries, keys, head width) for attention, and (rows, columns) for norm and softmax.
    A convolution may add (filter area, stride, is channels-last), and `dims.py` has what products and
    attention may add. A copy that takes one element at a time, as a strided one does, gives (elements,).
    """

    family: Family | str  # or `dims.PACKED` and a name
    flops: float
    bytes_moved: float
    dtype: str  # torch's spelling: "float32", "bfloat16", "int64", "bool"; or "tf32"
    dims: tuple[int, ...] = ()
    only: Only = Only.ANYWHERE


@dataclass(slots=True)
class PendingTensor:
    role: Role
    shape: tuple[int, ...]
    dtype: str
    size_bytes: int
    cpu_bytes: int
    base: int
    writer: int = -1
    held_until: int = -1


@dataclass(slots=True)
class PendingWeight:
    names: list[str]
    module: str
    trainable: bool
    gradient: int = -1
    state_bytes: int = 0


@dataclass(slots=True)
class PendingOp:
    """An op before `build`. Its fields are those of `columns.Ops`. With no kernels or time, it is free."""

    name: str
    kind: str  # the operator, such as "linear"
    module: str = ""  # a dotted path, such as "layers.0.mlp"
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    touched_bytes: Mapping[int, int] = field(default_factory=dict)  # tensors that are read only in part
    workspace_bytes: int = 0
    cpu_workspace_bytes: int = 0
    time_ms: Mapping[str, float] = field(default_factory=dict)  # by device kind, instead of kernels
    after: list[int] = field(default_factory=list)
    stage: Stage = Stage.FORWARD
    forward: int = -1
    phase: int = 0


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would scan an import's many live objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class GraphBuilder:
    """Tensors and ops are known by the index that adding them returns, and may be changed until `build`.

    `source` names the importer. With `returns_outputs`, outputs are sent back to the first input's device.
    Views and in-place ops are colocated with their storage, and a backward op with its forward op.
    """

    def __init__(self, name: str, source: str, *, returns_outputs: bool = False) -> None:
        self.name = name
        self.source = source
        self.returns_outputs = returns_outputs
        self.ops: list[PendingOp] = []
        self.tensors: list[PendingTensor] = []
        self.weights: dict[int, PendingWeight] = {}  # by tensor
        self.inputs: dict[str, int] = {}
        self.outputs: list[int] = []
        self.phases = [Phase("step", 1)]
        self._names: dict[str, int] = {}
        self._op_ties: list[tuple[int, int]] = []
        self._storage_ties: list[tuple[int, int]] = []
        self._readers_since_write: defaultdict[int, list[int]] = defaultdict(list)  # by storage
        self._last_mutator: dict[int, int] = {}  # by storage
        self._renewed: dict[int, int] = {}

    def add_tensor(
        self,
        shape: Sequence[int],
        dtype: str,
        size_bytes: int,
        *,
        view_of: int | None = None,
        cpu_bytes: int | None = None,
        role: Role = Role.ACTIVATION,
    ) -> int:
        """A tensor for an op to write. A view's `size_bytes` is what a copy of it would take."""
        tensor = len(self.tensors)
        base = tensor if view_of is None else self.tensors[view_of].base
        on_cpu = size_bytes if cpu_bytes is None else cpu_bytes
        self.tensors.append(PendingTensor(role, tuple(shape), dtype, size_bytes, on_cpu, base))
        return tensor

    def add_input(self, name: str, shape: Sequence[int], dtype: str, size_bytes: int) -> int:
        self.inputs[name] = self.add_tensor(shape, dtype, size_bytes, role=Role.INPUT)
        return self.inputs[name]

    def add_weight(
        self,
        names: Sequence[str],
        shape: Sequence[int],
        dtype: str,
        size_bytes: int,
        *,
        trainable: bool,
        module: str = "",
    ) -> int:
        """Add a parameter or buffer, and return its tensor. A tied weight has several names."""
        tensor = self.add_tensor(shape, dtype, size_bytes, role=Role.WEIGHT)
        self.weights[tensor] = PendingWeight(list(names), module, trainable)
        return tensor

    def add_output(self, tensor: int) -> None:
        self.outputs.append(self.current(tensor))

    def add_op(self, pending: PendingOp, *, mutates: Iterable[int] = ()) -> int:
        """Append an op that may change the tensors `mutates` in place. A repeated name gets a suffix."""
        op = len(self.ops)
        check_op_count(op + 1)
        pending.name = self._unique(pending.name)
        pending.phase = len(self.phases) - 1
        # A backward op reads what was saved, not what has become of it since.
        reads = map(self.current, pending.reads) if pending.stage == Stage.FORWARD else pending.reads
        pending.reads = list(dict.fromkeys(reads))
        self.ops.append(pending)
        for storage in {self.tensors[tensor].base for tensor in mutates}:
            pending.after += self._readers_since_write.pop(storage, [])
            self._last_mutator[storage] = op
            self.keep_with(op, storage)
        for tensor in pending.reads:
            self._readers_since_write[self.tensors[tensor].base].append(op)
        for tensor in pending.writes:
            self.tensors[tensor].writer = op
            if self.tensors[tensor].base != tensor:
                self.keep_with(op, tensor)
        if pending.forward >= 0:
            self.keep_together(op, pending.forward)
        return op

    def current(self, tensor: int) -> int:
        """The tensor's latest version. An in-place write to its storage makes a new one, as in SSA."""
        latest = self._renewed.get(tensor, tensor)
        old = self.tensors[latest]
        mutator = self._last_mutator.get(old.base, -1)
        if mutator > old.writer:
            self.tensors.append(replace(old, role=Role.ACTIVATION, writer=mutator))
            latest = self._renewed[tensor] = len(self.tensors) - 1
            self.ops[mutator].writes.append(latest)
        return latest

    def keep_together(self, op: int, other_op: int) -> None:
        """Require the two ops to share a device."""
        self._op_ties.append((op, other_op))

    def keep_with(self, op: int, tensor: int) -> None:
        """Run the op where the tensor's storage is: at its writer, its home, or an input's first reader."""
        self._storage_ties.append((op, self.tensors[tensor].base))

    def start_phase(self, name: str, repeats: float) -> None:
        """Ops added from now on run `repeats` times a step, after those added so far."""
        self.phases = [*(self.phases if self.ops else []), Phase(name, repeats)]
        for history in (self._readers_since_write, self._last_mutator, self._renewed):
            history.clear()

    @collector_paused()
    def build(self) -> Graph:
        if not self.ops:
            raise InputError(f"{self.name} has no ops, so there is nothing to place. Check the model.")
        weights = self.weights.values()
        sizes = [max(tensor.size_bytes, tensor.cpu_bytes) for tensor in self.tensors]
        check_limits(self.name, [op.module for op in self.ops] + [it.module for it in weights], sizes)
        colocation = self._colocation()
        return Graph(
            name=self.name,
            source=self.source,
            ops=self._op_columns(colocation[: len(self.ops)]),
            kernels=kernel_columns([op.kernels for op in self.ops]),
            tensors=Tensors(
                role=ints(tensor.role for tensor in self.tensors),
                size_bytes=ints(tensor.size_bytes for tensor in self.tensors),
                cpu_bytes=ints(tensor.cpu_bytes for tensor in self.tensors),
                base=ints(tensor.base for tensor in self.tensors),
                shapes=Ragged.of([tensor.shape for tensor in self.tensors]),
                dtypes=tuple(tensor.dtype for tensor in self.tensors),
                held_until=ints(tensor.held_until for tensor in self.tensors),
            ),
            weights=Weights(
                names=tuple(tuple(weight.names) for weight in weights),
                modules=tuple(weight.module for weight in weights),
                tensor=ints(self.weights),
                gradient=ints(weight.gradient for weight in weights),
                state_bytes=ints(weight.state_bytes for weight in weights),
                colocation=colocation[len(self.ops) :],
            ),
            inputs=dict(self.inputs),
            outputs=ints(dict.fromkeys(self.outputs)),
            returns_outputs=self.returns_outputs,
            phases=tuple(self.phases),
        )

    def _unique(self, name: str) -> str:
        unique = name
        while unique in self._names:
            self._names[name] += 1
            unique = f"{name}#{self._names[name]}"
        self._names[unique] = 0
        return unique

    def _colocation(self) -> Ints:
        """A label for each op, then for each weight."""
        owner = {tensor: len(self.ops) + index for index, tensor in enumerate(self.weights)}
        for op, pending in enumerate(self.ops):
            for tensor in (*pending.writes, *pending.reads):
                owner.setdefault(tensor, op)
        ties = self._op_ties + [(op, owner[tensor]) for op, tensor in self._storage_ties if tensor in owner]
        return connected_sets(len(self.ops) + len(self.weights), ties)

    def _op_columns(self, colocation: Ints) -> Ops:
        ops = self.ops
        kinds = dict.fromkeys(kind for op in ops for kind in op.time_ms)
        return Ops(
            names=tuple(op.name for op in ops),
            kinds=tuple(op.kind for op in ops),
            modules=tuple(op.module for op in ops),
            phase=ints(op.phase for op in ops),
            stage=ints(op.stage for op in ops),
            forward=ints(op.forward for op in ops),
            colocation=colocation,
            reads=Ragged.of([op.reads for op in ops]),
            read_bytes=ints(
                op.touched_bytes.get(tensor, self.tensors[tensor].size_bytes)
                for op in ops
                for tensor in op.reads
            ),
            writes=Ragged.of([op.writes for op in ops]),
            after=Ragged.of([sorted(set(op.after)) for op in ops]),
            workspace_bytes=ints(op.workspace_bytes for op in ops),
            cpu_workspace_bytes=ints(op.cpu_workspace_bytes for op in ops),
            time_ms={kind: floats(op.time_ms.get(kind, math.nan) for op in ops) for kind in kinds},
        )


def check_limits(name: str, modules: Iterable[str], sizes: Sequence[int]) -> None:
    """Refuse a graph with these modules and these tensors' bytes, if they are too deep or too large."""
    for path in set(modules):
        check_module_depth(path)
    if max(sizes, default=0) > MAX_TENSOR_BYTES or sum(sizes) > MAX_MEMORY_BYTES:
        raise InputError(
            f"The tensors of {name} are too large: the limits are 1 PiB for one, and 4 EiB for all. "
            "Check the inputs' shapes, and the units of any sizes."
        )


def kernel_columns(by_op: Sequence[Sequence[Kernel]]) -> Kernels:
    kernels = [kernel for own in by_op for kernel in own]
    return Kernels(
        op=np.repeat(np.arange(len(by_op)), ints(map(len, by_op))),
        families=tuple(kernel.family for kernel in kernels),
        dtypes=tuple(kernel.dtype for kernel in kernels),
        flops=floats(kernel.flops for kernel in kernels),
        bytes_moved=floats(kernel.bytes_moved for kernel in kernels),
        dims=Ragged.of([kernel.dims for kernel in kernels]),
        only=ints(kernel.only for kernel in kernels),
    )
