"""Turns each torch call of a run into an op."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from placer.graph.builder import GraphBuilder, PendingOp, collector_paused
from placer.graph.columns import LOSS, Only
from placer.graph.quantize import Format
from placer.importers.torch.names import function_name, op_name, value_operands
from placer.importers.torch.proxies import Proxies, on_cpu
from placer.importers.torch.recording import fused, quantized
from placer.importers.torch.recording.backward import Entry, Tape, current_region, node_of
from placer.importers.torch.recording.dispatch_cache import DispatchCache
from placer.importers.torch.recording.known_values import MaskKeepingProxies
from placer.importers.torch.recording.lifetimes import Lifetimes
from placer.importers.torch.recording.tensor_ids import TensorIds, described
from placer.importers.torch.recording.work import Account, AtenWatcher, Work
from placer.importers.torch.tensors import operands, size_bytes, storage_of, stored_bytes, unbatched
from placer.torch_compat import (
    is_in_custom_function,
    next_node_number,
    node_number,
    tree_map_only,
    without_torch_function,
)

T = TypeVar("T")


@dataclass(slots=True)
class Call:
    """The torch call that is running."""

    work: Work = field(default_factory=Work)
    entry: Entry = field(default_factory=Entry)
    only: Only = Only.ANYWHERE  # CPU while a part runs that an accelerator would fuse
    saved: list[tuple[Tensor, Only]] = field(default_factory=list)
    fused_private_bytes: int = 0


class Recorder(TorchFunctionMode):
    """Inside `session`, torch calls made `with recorder:` become ops of `builder`."""

    def __init__(self, builder: GraphBuilder, proxies: Proxies, *, training: bool) -> None:
        super().__init__()
        self.builder = builder
        self.proxies = proxies
        self.training = training
        self.ids = TensorIds(builder, proxies)
        self.tape = Tape(builder)
        self.lifetimes = Lifetimes(builder)
        self.watcher = AtenWatcher(proxies, self._account)
        self.modules = [""]  # the paths of those that are running, innermost last
        self.formats: dict[str, Format] = {}  # of the quantised weights, by name
        self.custom_functions: set[str] = set()  # the modules whose own code applies one
        self._known = proxies.known if isinstance(proxies, MaskKeepingProxies) else None
        self._call: Call | None = None
        self.occurrences: Counter[tuple[str, str]] = Counter()
        self._first_of_loss: int | None = None  # the tensors before this one are the model's
        self._saved_storages = WeakIdKeyDictionary()
        self._carry_gradients: set[int] = set()  # inside a custom function, `requires_grad` does not tell

    def __enter__(self) -> Self:
        self.lifetimes.depth += 1
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self.lifetimes.depth -= 1

    @contextmanager
    def session(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.proxies.restore)
            if self.proxies.fake_mode:
                stack.enter_context(self.proxies.fake_mode)
                if self._known:
                    stack.enter_context(self._known)
                self.watcher.cache = stack.enter_context(DispatchCache(self.proxies.fake_mode))
                stack.enter_context(collector_paused())  # a real run needs it, to free its tensors
            if self.training:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._save, lambda saved: saved))
            stack.enter_context(self.watcher)
            yield

    def start_loss(self) -> None:
        """Later ops are the user's own, outside the model, and run where its outputs are returned."""
        self._first_of_loss = len(self.builder.tensors)

    def finish_loss(self, loss: Tensor) -> int:
        """The tensor that the backward pass starts from. A loss computed by the model gets a "seed" op."""
        number = self.read(loss)
        if not self._is_returned(number):
            return number
        seed = self.builder.add_tensor(*described(loss))
        op = self.builder.add_op(PendingOp(op_name(LOSS, "seed", 0), "seed", reads=[number], writes=[seed]))
        self._keep_with_caller(op)
        self.tape.entries[op] = Entry(gradients_for=[number])
        return seed

    def read(self, tensor: Tensor) -> int:
        """The graph's tensor for one that an op reads or that the run returns."""
        tensor = self._adopt(tensor)
        number = self.ids[tensor]
        if self._is_returned(number):
            return number
        # A custom function's autograd node is attached after its ops were recorded, so claim it here.
        if (node := node_of(tensor)) and (
            entry := self.tape.entries.get(self.builder.tensors[number].writer)
        ):
            self.tape.claim([node_number(node)], entry)
        return number

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        if self._call is None and not all(tensor in self.ids for tensor in operands((args, kwargs))):
            args, kwargs = tree_map_only(Tensor, self._adopt, (args, kwargs))
        if self.proxies.fake_mode:
            if name in ("cuda", "pin_memory"):
                return args[0]
            args, kwargs = on_cpu(name, args, kwargs)
        if self._known:
            self._known.check(name, operands(args))
        run = partial(self._run, name, func, types, args, kwargs)
        return run() if self._call else self.record(name, value_operands(name, args, kwargs), run)

    def record(self, kind: str, inputs: Sequence[Tensor], run: Callable[[], T]) -> T:
        """Call `run`, and make one op of all that it does, unless it only reads metadata."""
        module = self.modules[-1] if self._first_of_loss is None else LOSS
        occurrence = self.occurrences[module, kind]
        self.occurrences[module, kind] += 1
        if module != LOSS and is_in_custom_function():
            self.custom_functions.add(module)
        needs_gradient = [tensor.requires_grad for tensor in inputs]
        first_node = next_node_number()
        call = self._call = Call()
        try:
            result = run()
        finally:
            self._call = None
        outputs = list({id(out): out for out in operands(result) if out not in self.ids}.values())
        if not (outputs or call.work.kernels):
            return result
        reads = [self.read(tensor) for tensor in inputs]
        by_storage = {id(storage_of(tensor)): read for tensor, read in zip(inputs, reads, strict=True)}
        returned = {storage for storage, read in by_storage.items() if self._is_returned(read)}
        if not call.work.kernels and all(id(storage_of(tensor)) in returned for tensor in outputs):
            for tensor in outputs:  # a view op would pin the output's producer to the loss's device
                self.ids[tensor] = by_storage[id(storage_of(tensor))]
            return result
        for storage in returned & call.work.mutated:  # and so would a write in place
            outputs += (tensor for tensor in inputs if id(storage_of(tensor)) == storage)
            del by_storage[storage]
        pending = PendingOp(op_name(module, kind, occurrence), kind, "" if module == LOSS else module, reads)
        op = self._add_op(pending, call, by_storage, outputs)
        if self.training:
            pairs = zip(reads, needs_gradient, strict=True)
            call.entry.gradients_for = [read for read, needs in pairs if needs or self._carries(read)]
            self._add_entry(op, call, [*inputs, *outputs])
            if is_in_custom_function() and call.entry.gradients_for:
                written = [read for storage, read in by_storage.items() if storage in call.work.mutated]
                self._carry_gradients.update(
                    pending.writes, (self.builder.tensors[it].base for it in written)
                )
            self.tape.claim(range(first_node, next_node_number()), call.entry)
        elif torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            self.lifetimes.add_cached_casts(op, call.work)
        self._set_workspace(pending, call.work)
        return result

    def _carries(self, tensor: int) -> bool:
        """Inside a custom function, a write in place passes the gradient on to all of its storage."""
        storage = self.builder.tensors[tensor].base if is_in_custom_function() else tensor
        return tensor in self._carry_gradients or storage in self._carry_gradients

    def _adopt(self, tensor: Tensor) -> Tensor:
        if unbatched(tensor) is not tensor:
            return tensor
        return self.ids.adopt(tensor, self.modules[-1], in_loss=self._first_of_loss is not None)

    def _account(self) -> Account | None:
        return (self._call.work, self._call.only) if self._call else None

    def _run(self, name: str, func: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        call = self._call
        assert call is not None
        if name == "multi_head_attention_forward" and hasattr(torch.overrides, "redispatch_function"):
            with self:  # still one op, but the attention and dropout inside it are seen
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if func is torch.ops.higher_order.cond:
            predicate, if_true, if_false, branch_args = args
            with self:
                return (if_true if self.proxies.fake_mode or predicate else if_false)(*branch_args)
        if self.formats and name in ("linear", "embedding") and (kernel := self._kernel_of(args[1:2])):
            if name == "embedding":  # torchao unpacks the whole table
                return func(args[0], args[1].clone(), *args[2:], **kwargs)
            if (result := func(*args, **kwargs)).requires_grad:
                for tensor in quantized.kept_for_backward(kernel, *args[:2]):
                    self._save(tensor)
            return result
        if name in fused.RULES:
            return self._run_fused(call, name, func, args, kwargs)
        return func(*args, **kwargs)

    def _kernel_of(self, arguments: Sequence[Any]) -> str:
        """That of the first quantised weight among them, if any."""
        weights = (self.builder.weights.get(self.ids[it]) for it in operands(arguments) if it in self.ids)
        formats = (self.formats.get(weight.names[0]) for weight in weights if weight)
        return next((it.kernel for it in formats if it), "")

    def _run_fused(
        self, call: Call, name: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Record the call's own kernels as CPU-only, and add its fused rule's for accelerators."""
        first_kernel, first_saved, first_node = len(call.work.kernels), len(call.saved), next_node_number()
        call.only = Only.CPU
        result = func(*args, **kwargs)
        call.only = Only.ANYWHERE
        rule = fused.RULES[name](result, *args, **kwargs)
        if rule is None:
            kernels = call.work.kernels
            kernels[first_kernel:] = [
                kernel._replace(only=Only.ANYWHERE) for kernel in kernels[first_kernel:]
            ]
            call.saved[first_saved:] = [(tensor, Only.ANYWHERE) for tensor, _ in call.saved[first_saved:]]
            return result
        call.work.kernels += (kernel._replace(only=Only.ACCELERATOR) for kernel in rule.forward)
        call.work.on_accelerator.add(rule.workspace_bytes + sum(map(size_bytes, operands(result))))
        if next_node_number() > first_node:
            self.tape.claim(range(first_node, next_node_number()), call.entry, Only.CPU)
            call.entry.work.kernels += (kernel._replace(only=Only.ACCELERATOR) for kernel in rule.backward)
            call.entry.work.on_accelerator.add(rule.workspace_bytes)
        if len(call.saved) > first_saved:  # nothing is saved inside a checkpoint
            call.saved += ((tensor, Only.ACCELERATOR) for tensor in rule.saved)
            call.fused_private_bytes += rule.private_bytes
            call.work.on_accelerator.add(rule.private_bytes)
        return result

    def _save(self, tensor: Tensor) -> Tensor:
        with without_torch_function():
            if self._call:
                self._call.saved.append((tensor, self._call.only))
            # A custom function saves after its last op. What a checkpoint's rerun saves is no op's.
            elif self.lifetimes.depth and self.tape.entries and tensor in self.ids:
                self.tape.entries[len(self.builder.ops) - 1].saved.append(self.ids[tensor])
            # A node that held its own output would never be freed.
            cache = self.watcher.cache
            return cache.detached(tensor) if cache and self._call else tensor.detach()

    def _is_returned(self, tensor: int) -> bool:
        """Whether the loss is running and the model made this storage, so that the loss reads a copy."""
        return self._first_of_loss is not None and self.builder.tensors[tensor].base < self._first_of_loss

    def _add_op(
        self, pending: PendingOp, call: Call, by_storage: Mapping[int, int], outputs: Sequence[Tensor]
    ) -> int:
        """`by_storage` has the tensors that the op reads, by their storage's `id`."""
        mutated = [read for storage, read in by_storage.items() if storage in call.work.mutated]
        pending.kernels = call.work.kernels
        pending.touched_bytes = {
            read: min(call.work.touched_bytes[storage], self.builder.tensors[read].size_bytes)
            for storage, read in by_storage.items()
            if storage in call.work.touched_bytes
        }
        for tensor in outputs:
            view_of = by_storage.get(id(storage_of(tensor)))
            pending.writes.append(self.builder.add_tensor(*described(tensor), view_of=view_of))
            self.ids[tensor] = pending.writes[-1]
            if view_of is None:
                self.lifetimes.watch(tensor, pending.writes[-1])
        op = self.builder.add_op(pending, mutates=mutated)
        if self._first_of_loss is not None:
            self._keep_with_caller(op)
        return op

    def _keep_with_caller(self, op: int) -> None:
        if self.builder.inputs:
            self.builder.keep_with(op, next(iter(self.builder.inputs.values())))

    def _set_workspace(self, pending: PendingOp, work: Work) -> None:
        """All that the op allocated at its peak, less what outlives it."""
        tensors = self.builder.tensors
        kept = [tensors[tensor] for tensor in pending.writes if tensors[tensor].base == tensor]
        pending.workspace_bytes = max(0, work.on_accelerator.peak_bytes - sum(it.size_bytes for it in kept))
        pending.cpu_workspace_bytes = max(0, work.on_cpu.peak_bytes - sum(it.cpu_bytes for it in kept))

    def _add_entry(self, op: int, call: Call, visible: Sequence[Tensor]) -> None:
        """Record what the op saves for backward: operands, results, and one tensor for everything else."""
        entry = self.tape.entries[op] = call.entry
        pending = self.builder.ops[op]
        by_storage: dict[int, list[Tensor]] = {}
        for tensor in visible:
            by_storage.setdefault(id(storage_of(tensor)), []).append(tensor)
        private_bytes = {Only.CPU: 0, Only.ACCELERATOR: call.fused_private_bytes}
        for tensor, only in call.saved:
            if id(storage_of(tensor)) in by_storage:
                entry.saved += (self.ids[alias] for alias in by_storage[id(storage_of(tensor))])
                self.lifetimes.note_saved(op, entry.saved[-1], only)
                continue
            # Autocast's copy of a weight is made once, however many ops save it.
            counted = self._saved_storages.setdefault(storage_of(tensor), set())
            for device in private_bytes.keys() - counted:
                if only in (Only.ANYWHERE, device):
                    private_bytes[device] += stored_bytes(tensor)
                    counted.add(device)
        if any(private_bytes.values()):
            size = private_bytes[Only.ACCELERATOR]
            private = self.builder.add_tensor((size,), "uint8", size, cpu_bytes=private_bytes[Only.CPU])
            self.builder.tensors[private].writer = op
            pending.writes.append(private)
            entry.saved.append(private)
        entry.region = current_region()
