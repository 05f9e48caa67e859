"""Reads a plan as instructions for each module: run whole on one device, or route each call."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import nn

from placer.graph.blocks import lineage
from placer.graph.graph import Graph, Role, Stage
from placer.graph.torch_import.names import LOSS
from placer.runtime.eager.calls import HOST_OPERANDS, MIRRORED
from placer.simulator.record import PlanRecord

Signature = tuple[int, bool]
"""A tensor's rank, and whether it is floating-point: what other batch sizes and autocast leave the same."""

_CALL = re.compile(r".*/([^/#]+)(?:#(\d+))?")


class Route(NamedTuple):
    """One op of the plan."""

    device: torch.device
    is_view: bool
    shapes: tuple[tuple[int, ...], ...]  # of its distinct operands, when it was recorded
    last_reads: tuple[int, ...]  # the positions of the operands that its device does not read again


@dataclass(eq=False)
class Scope:
    """How a module's calls run. Copies of the module share it."""

    path: str  # the module that the names of its ops start with
    devices: tuple[torch.device, ...]  # all of the plan's
    routes: Mapping[str, Mapping[int, Route]]  # by function and occurrence
    device: torch.device | None = None  # set if the module is whole
    own_device: torch.device | None = None  # set if the ops directly in it share one
    training: bool = False
    signatures: frozenset[Signature] = frozenset()  # of the tensors that it reads from outside
    arguments: int = 0  # how many of them one call reads
    writes_arguments: bool = False
    suspect: bool = False  # it makes tensors, or reads some that stay on the CPU
    self_sufficient: dict[bool, bool] = field(default_factory=dict)  # as found out, by training mode

    def __deepcopy__(self, _: object) -> Self:
        return self


def make_scopes(
    model: nn.Module, record: PlanRecord, devices: Sequence[torch.device], held: set[str], phase: int = 0
) -> dict[str, Scope]:
    """A scope for each module that needs one in the phase, by path. `held` names the movable tensors."""
    return dict(_Reading(model, record, devices, held, phase).scopes("", "", inside_whole=False))


class _Reading:
    def __init__(
        self,
        model: nn.Module,
        record: PlanRecord,
        devices: Sequence[torch.device],
        held: set[str],
        phase: int,
    ) -> None:
        graph = self.graph = record.graph
        self.modules = dict(model.named_modules())
        self.op_device = [devices[index] for index in record.op_devices.tolist()]
        homes = [devices[index] for index in record.weight_devices.tolist()]
        self.devices = tuple(dict.fromkeys(self.op_device + homes))
        self.home = dict(zip(graph.weights.tensor.tolist(), homes, strict=True))
        self.unmoved = {
            tensor
            for tensor, names in zip(self.home, graph.weights.names, strict=True)
            if held.isdisjoint(names)
        }
        # A KV cache is no argument, and no input of the caller's.
        self.kept = {*self.home, *np.flatnonzero(graph.tensors.role == Role.INPUT).tolist()}
        self.kept -= set(graph.inputs.values())
        self.reads = {op: graph.ops.reads[op].tolist() for op in _model_ops(graph, phase)}
        self.base = graph.tensors.base.tolist()
        writes = graph.ops.writes
        self.writer = dict(zip(writes.values.tolist(), writes.rows.tolist(), strict=True))
        self.last_reader = {
            (tensor, self.op_device[op]): op for op, reads in self.reads.items() for tensor in reads
        }
        for reader in [op for tensor in graph.inputs.values() for op in graph.readers[tensor].tolist()][:1]:
            # The outputs are read once more, on their way to the caller.
            self.last_reader |= {(tensor, self.op_device[reader]): -1 for tensor in graph.outputs.tolist()}
        self.own: defaultdict[str, list[int]] = defaultdict(list)
        self.below: defaultdict[str, list[int]] = defaultdict(list)
        for op in self.reads:
            self.own[graph.ops.modules[op]].append(op)
            for path in lineage(graph.ops.modules[op]):
                self.below[path].append(op)
        self.stored: defaultdict[str, set[torch.device]] = defaultdict(set)
        for tensor, names in zip(self.home, graph.weights.names, strict=True):
            if len(graph.tensors.shapes[tensor]):  # a scalar, such as a count of batches, may be anywhere
                for path in {path for name in names for path in lineage(name.rpartition(".")[0])}:
                    self.stored[path].add(self.home[tensor])
        self.children: defaultdict[str, list[str]] = defaultdict(list)
        for path in filter(None, self.modules):
            self.children[path.rpartition(".")[0]].append(path)
        # FX names all ops after the root, but for those in torch's own layers.
        self.is_flat = all(
            type(self.modules[path]).__module__.startswith("torch.") for path in self.own if path
        ) and bool(self.own.get(""))

    def scopes(self, path: str, namer: str, *, inside_whole: bool) -> Iterator[tuple[str, Scope]]:
        """`namer` is the nearest module above that has ops of its own."""
        if path and not self.below[path]:
            return
        namer = path if self.own[path] else namer
        device = self._whole_device(path)
        if device is not None and not inside_whole and self.is_flat and path != namer and path:
            device = None
        is_called = type(self.modules[path]).forward is not nn.Module.forward or not path
        if is_called or self.own[path]:
            yield path, self._split(namer) if device is None else self._whole(path, device)
        for child in self.children[path]:
            if device is None or self._may_be_called_alone(child, path):
                yield from self.scopes(child, namer, inside_whole=device is not None)

    def _whole_device(self, path: str) -> torch.device | None:
        ops = self.below[path]
        used = {self.op_device[op] for op in ops} | self.stored[path]
        used |= {self.home[tensor] for op in ops for tensor in self.reads[op] if tensor in self.home}
        return used.pop() if len(used) == 1 else None

    def _may_be_called_alone(self, child: str, parent: str) -> bool:
        """Whether code outside a whole module may call this part of it, as `generate` calls an encoder."""
        if len(self.devices) == 1:
            is_model = any(hasattr(part, "main_input_name") for part in self.modules[child].modules())
            return is_model or (not parent and bool(self.children[child]))
        if not self.own[parent]:
            return True
        own, inner = set(self.own[parent]), set(self.below[child])
        return any(own.isdisjoint(run) and not inner.isdisjoint(run) for run in _runs(self.below[parent]))

    def _split(self, path: str) -> Scope:
        routes: dict[str, dict[int, Route]] = {}
        for op in self.own[path]:
            if not (call := _CALL.fullmatch(self.graph.ops.names[op])):
                continue
            route = self._route(op)
            if call[1] in MIRRORED:
                known = routes.setdefault(MIRRORED[call[1]], {})
                is_last_for_all = len(route.last_reads) == len(route.shapes)
                known[len(known)] = route if is_last_for_all else route._replace(last_reads=())
            else:
                routes.setdefault(call[1], {})[int(call[2] or 0)] = route
        used = {self.op_device[op] for op in self.own[path]}
        return Scope(path, self.devices, routes, own_device=used.pop() if len(used) == 1 else None)

    def _route(self, op: int) -> Route:
        reads, device = self.reads[op], self.op_device[op]
        return Route(
            device,
            is_view=self._is_view(op),
            shapes=tuple(tuple(self.graph.tensors.shapes[tensor].tolist()) for tensor in reads),
            last_reads=tuple(at for at, tensor in enumerate(reads) if self.last_reader[tensor, device] == op),
        )

    def _is_view(self, op: int) -> bool:
        return len(self.reads[op]) == 1 and self._aliases(op) and not self.graph.op_bytes_moved[op]

    def _aliases(self, op: int) -> bool:
        return any(self.base[tensor] != tensor for tensor in self.graph.ops.writes[op].tolist())

    def _whole(self, path: str, device: torch.device) -> Scope:
        graph, ops = self.graph, self.below[path]
        inside = set(ops)
        outside = [
            {
                tensor
                for op in run
                for tensor in self.reads[op]
                if tensor not in self.home and self.writer.get(tensor) not in inside
            }
            for run in _runs(ops)
        ]
        floating = ("float", "bfloat")
        makes_tensors = any(
            not self.reads[op] or graph.ops.kinds[op] in HOST_OPERANDS or self.unmoved & set(self.reads[op])
            for op in ops
        )
        return Scope(
            path,
            self.devices,
            routes={},
            device=device,
            own_device=device,
            training=graph.training,
            signatures=frozenset(
                (len(graph.tensors.shapes[tensor]), graph.tensors.dtypes[tensor].startswith(floating))
                for tensors in outside
                for tensor in tensors
            ),
            arguments=min(map(len, outside), default=0),
            writes_arguments=any(
                self.writer.get(self.base[tensor]) not in inside and self.base[tensor] not in self.kept
                for op in ops
                if graph.op_bytes_moved[op]
                for tensor in graph.ops.writes[op].tolist()
            ),
            suspect=makes_tensors and device.type != "cpu",
        )


def _model_ops(graph: Graph, phase: int) -> list[int]:
    """The phase's forward ops, without those of the loss."""
    forward: list[int] = np.flatnonzero(
        (graph.ops.stage == Stage.FORWARD) & (graph.ops.phase == phase)
    ).tolist()
    return [op for op in forward if not graph.ops.names[op].startswith(LOSS)]


def _runs(ops: Sequence[int]) -> list[list[int]]:
    """Ascending ops, cut wherever others run between them."""
    return [[op for _, op in run] for _, run in groupby(enumerate(ops), lambda pair: pair[1] - pair[0])]
