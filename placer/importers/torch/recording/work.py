"""Watches aten calls, and charges each to the op whose forward or backward made it."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from placer.graph.builder import Kernel
from placer.graph.columns import Only
from placer.importers.torch.proxies import Proxies
from placer.importers.torch.recording.aten_costs import (
    AtenCall,
    cpu_scratch_bytes,
    estimate,
    partial_read,
    rule_for,
)
from placer.importers.torch.recording.dispatch_cache import DEVICE, CachedCall, DispatchCache
from placer.importers.torch.recording.shape_rules import SHAPE_RULES
from placer.importers.torch.tensors import operands, storage_of, stored_bytes
from placer.torch_compat import HigherOrderOperator, OpOverload, UnguardedDispatchMode, schema_of

_NOT_REPEATED = ("matmul", "conv", "unknown")
"""Kernels that are worked out at each call: torch's precision may have been set, and a guess is reported."""


@dataclass(slots=True)
class Allocations:
    live_bytes: int = 0
    peak_bytes: int = 0

    def add(self, size_bytes: int) -> None:
        self.live_bytes += size_bytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


@dataclass(slots=True)
class Work:
    """The kernels and allocations of one op's forward or backward."""

    kernels: list[Kernel] = field(default_factory=list)
    on_cpu: Allocations = field(default_factory=Allocations)
    on_accelerator: Allocations = field(default_factory=Allocations)
    mutated: set[int] = field(default_factory=set)  # storages, by `id`
    touched_bytes: dict[int, int] = field(default_factory=dict)  # by the storage's `id`
    recomputed: "Work | None" = None  # during a checkpoint's recomputation, also gets the allocations


Account = tuple[Work, Only]
"""Where aten calls are charged, and on which devices they would run."""


class AtenWatcher(UnguardedDispatchMode):
    """Adds each aten call's kernels and allocations to the `Work` that `account()` returns, if any."""

    supports_higher_order_operators = True

    def __init__(self, proxies: Proxies, account: Callable[[], Account | None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.account = account
        self.unknown: set[str] = set()
        self.cache: DispatchCache | None = None  # the mode below this one
        self._proxies = proxies
        self._kernels: dict[CachedCall, list[Kernel]] = {}  # where these are all that a call costs

    def __torch_dispatch__(
        self,
        func: OpOverload | HigherOrderOperator,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, cached = kwargs or {}, None
        if self.cache:
            if func is DEVICE and (device := self.cache.device_of(args[0])):
                return device
            if (cached := self.cache.find(func, args, kwargs)) and cached in self._kernels:
                return self._repeat(cached, *self.cache.results(cached, args[0]))
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if not isinstance(func, OpOverload):  # such as `while_loop`, whose body runs out of sight
            result = func(*args, **kwargs)
            if account := self.account():
                self.unknown.add(func.name())
                account[0].kernels += estimate(AtenCall(args, operands((args, kwargs)), operands(result)))
            return result
        mutated = mutated_by(func, args, kwargs)
        for tensor in mutated:
            self._proxies.protect(tensor)
        run = SHAPE_RULES.get(func, func) if self._proxies.fake_mode else func
        result = run(*args, **kwargs)
        if (account := self.account()) or cached:
            call = AtenCall(args, operands((args, kwargs)), operands(result))
            kernels = (rule_for(func) or estimate)(call)
            if account:
                account[0].mutated.update(id(storage_of(tensor)) for tensor in mutated)
                self._charge(func, call, kernels, *account)
            is_special = run is not func or any(kernel.family in _NOT_REPEATED for kernel in kernels)
            # Batch norm's schema, which the cache goes by, hides its writes.
            if cached and not (is_special or partial_read(func, call) or (mutated and cached.layouts)):
                self._kernels[cached] = kernels
        return result

    def _repeat(self, cached: CachedCall, result: Any, new: Sequence[Tensor]) -> Any:
        """Most of a large model's calls are like an earlier one, and cost the same."""
        if account := self.account():
            if not cached.layouts:
                account[0].mutated.add(id(storage_of(result)))
            _add(self._kernels[cached], new, *account)
        return result

    def _charge(
        self, function: OpOverload, call: AtenCall, kernels: list[Kernel], work: Work, only: Only
    ) -> None:
        if rule_for(function) is None and only == Only.ANYWHERE:
            self.unknown.add(str(function.overloadpacket))
        if part := partial_read(function, call):
            work.touched_bytes[id(storage_of(part[0]))] = part[1]
        old = {id(storage_of(tensor)) for tensor in call.inputs}
        _add(kernels, [tensor for tensor in call.outputs if id(storage_of(tensor)) not in old], work, only)
        if scratch_bytes := cpu_scratch_bytes(function, call):
            work.on_cpu.add(scratch_bytes)
            work.on_cpu.add(-scratch_bytes)


def _add(kernels: list[Kernel], new: Sequence[Tensor], work: Work, only: Only) -> None:
    """Add a call's kernels to the work, and its `new` storages for as long as they live."""
    work.kernels += [kernel._replace(only=kernel.only or only) for kernel in kernels] if only else kernels
    for tensor in new:
        owners = [work.on_cpu] if only else [work.on_cpu, work.on_accelerator]
        if also := work.recomputed:
            owners += [also.on_cpu] if only else [also.on_cpu, also.on_accelerator]
        size_bytes = stored_bytes(tensor)
        _allocate(owners, size_bytes)
        weakref.finalize(storage_of(tensor), _allocate, owners, -size_bytes)


def _allocate(owners: list[Allocations], size_bytes: int) -> None:
    for owner in owners:
        owner.add(size_bytes)


def mutated_by(function: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    if function in (torch.ops.aten.native_batch_norm.default, torch.ops.aten.cudnn_batch_norm.default):
        # Their schemas do not declare that training updates the statistics.
        return operands(args[3:5]) if args[5] else []
    written = _written_arguments(function)
    return operands([args[at] if at < len(args) else kwargs.get(name) for at, name in written])


@cache
def _written_arguments(function: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(schema_of(function).arguments)
    return [(at, arg.name) for at, arg in arguments if arg.alias_info and arg.alias_info.is_write]
