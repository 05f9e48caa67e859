"""Caches the results of aten calls on fake tensors, by their operands' layouts.

Layers repeat a few hundred calls many times. torch's own cache allows for symbolic shapes, which makes it
several times as slow.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from placer.torch_compat import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    UnguardedDispatchMode,
    fake_tensor_maker,
    schema_of,
    without_torch_dispatch,
)

_CPU, _META = torch.device("cpu"), torch.device("meta")
DEVICE = torch.ops.prim.device.default
_PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


class _Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    stored_bytes: int | None  # None for a view of the first operand
    is_whole: bool  # whether a view has its operand's layout, or another tensor spans its storage


class _Unusual(Exception):
    """A value that its layout does not describe."""


@dataclass(frozen=True, eq=False, slots=True)
class CachedCall:
    """What all calls of one function return, if their arguments have the same layouts."""

    kind: type
    layouts: list[_Layout]  # none if the call writes to its first operand, and returns that


class DispatchCache(UnguardedDispatchMode):
    """A mode just above this one can save time by asking `find` and `results` itself."""

    supports_higher_order_operators = True

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fake_mode, self._as_fake = fake_mode, fake_tensor_maker(fake_mode, _CPU)
        self._calls: dict[Hashable, CachedCall] = {}

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is DEVICE and (device := self.device_of(args[0])):
            return device
        if (key := _call_key(func, args, kwargs)) is None:
            return func(*args, **kwargs)
        if cached := self._calls.get(key):
            return self.results(cached, args[0])[0]
        result = func(*args, **kwargs)
        if schema_of(func).is_mutable:
            if result is args[0] and key == _call_key(func, args, kwargs):
                self._calls[key] = CachedCall(FakeTensor, [])
        elif layouts := _layouts(result, args):
            self._calls[key] = CachedCall(type(result), layouts)
        return result

    def device_of(self, tensor: Tensor) -> torch.device | None:
        """The answer to `DEVICE`, which torch's C++ code asks of a fake tensor at nearly every call."""
        if isinstance(tensor, FakeTensor) and not self._fake_mode.in_kernel_invocation:
            return tensor.fake_device
        return None

    def find(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CachedCall | None:
        return self._calls.get(_call_key(func, args, kwargs))

    def results(self, cached: CachedCall, first: Any) -> tuple[Any, Sequence[Tensor]]:
        """What the call returns, given its first operand, and the tensors in that which have new storages."""
        if not cached.layouts:
            return first, []
        with without_torch_dispatch():
            tensors = [self._as_fake(_meta(layout, first)) for layout in cached.layouts]
        if cached.kind is FakeTensor:
            return tensors[0], [] if cached.layouts[0].stored_bytes is None else tensors
        new = [
            it for it, layout in zip(tensors, cached.layouts, strict=True) if layout.stored_bytes is not None
        ]
        return cached.kind(tensors), new

    def detached(self, tensor: Tensor) -> Tensor:
        """`tensor.detach()`, which no mode need see."""
        if not _is_plain(tensor):
            return tensor.detach()
        with without_torch_dispatch():
            return self._as_fake(tensor)


def _meta(layout: _Layout, first: Any) -> Tensor:
    shape, stride, offset, dtype, stored_bytes, is_whole = layout
    if is_whole:  # as most are, and these ways are quicker
        return (
            first if stored_bytes is None else torch.empty_strided(shape, stride, dtype=dtype, device=_META)
        )
    if stored_bytes is None:
        storage = first.untyped_storage()
    else:
        storage = torch.UntypedStorage(stored_bytes, device=_META)
    return torch.empty(0, dtype=dtype, device=_META).set_(storage, offset, shape, stride)


def _layouts(result: object, args: Sequence[Any]) -> list[_Layout] | None:
    """What it takes to make the result again, if that is possible."""
    tensors: Sequence[Any] = result if isinstance(result, tuple | list) else [result]
    if not all(_is_plain(tensor) and all(tensor is not arg for arg in args) for tensor in tensors):
        return None
    storages = [arg.untyped_storage() if isinstance(arg, Tensor) else None for arg in args]
    layouts = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        is_view = storage is storages[0]
        if not is_view and any(storage is other for other in storages):
            return None
        storages.append(storage)
        shape, stride, offset, dtype = key = _key(tensor)
        span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        fills = offset == 0 and 0 not in shape and storage.nbytes() == span * dtype.itemsize
        size_bytes, is_whole = (None, key == _key(args[0])) if is_view else (storage.nbytes(), fills)
        layouts.append(_Layout(shape, stride, offset, dtype, size_bytes, is_whole))
    return layouts


def _call_key(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """None for a call whose results cannot be cached."""
    if not (args and isinstance(args[0], (FakeTensor, list)) and _follows_layouts(function)):
        return None
    try:
        return id(function), torch.get_default_dtype(), *kwargs, *map(_key, (*args, *kwargs.values()))
    except _Unusual:
        return None


@cache
def _follows_layouts(function: object) -> bool:
    """Whether a call changes nothing but values, so that its operands' layouts decide its results'."""
    if not isinstance(function, OpOverload) or function.namespace != "aten":
        return False
    is_in_place = function.overloadpacket.__name__.endswith("_") and torch.Tag.pointwise in function.tags
    return is_in_place or not schema_of(function).is_mutable


def _is_plain(value: Any) -> bool:
    if type(value) is not FakeTensor or value.constant is not None or value.layout != torch.strided:
        return False
    return value.fake_device == _CPU and not (value.is_conj() or value.is_neg() or value.is_inference())


def _key(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is list or kind is tuple:
        return tuple([_key(item) for item in value])
    if not _is_plain(value):
        raise _Unusual
    return value.shape, value.stride(), value.storage_offset(), value.dtype
