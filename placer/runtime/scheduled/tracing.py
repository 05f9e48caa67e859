"""Traces a model once for each situation that it is called in, and leaves it as it was."""

import threading
import warnings
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from placer.errors import InputError, PlacerError, PlacerWarning
from placer.graph.torch_import.importer import random_state_kept, torch_logs_off
from placer.graph.torch_import.known_values import MaskKeepingStandIns
from placer.graph.torch_import.module import track
from placer.graph.torch_import.stand_ins import StandIns, borrowed
from placer.graph.torch_import.tensors import named_tensors, with_tensors_replaced
from placer.runtime.scheduled.precision import autocasting
from placer.runtime.scheduled.situation import PLAIN, Situation
from placer.runtime.scheduled.trace import Store, Trace
from placer.runtime.scheduled.tracer import Tracer

_TRACES_KEPT = 8
_traces: WeakKeyDictionary[nn.Module, dict[Hashable, Trace]] = WeakKeyDictionary()

TRACING = threading.RLock()
"""Held while a model holds stand-ins for its tensors, and by whoever must not see those."""


def trace_of(situation: Situation) -> Trace:
    """Every placement of a model shares its traces, so each is made once."""
    known = _traces.setdefault(situation.model, {})
    trace = known.pop(situation.key, None) or _trace_somehow(situation)
    known[situation.key] = trace
    if len(known) > _TRACES_KEPT:
        del known[next(iter(known))]
    return trace


class _Fake(MaskKeepingStandIns):
    """Knows the masks that hide nothing, on whichever device they are, so the model skips them as planned."""

    def __init__(self, full_masks: set[int]) -> None:
        super().__init__()
        self._full_masks = full_masks

    def _make(self, original: Tensor) -> Tensor:
        if id(original) not in self._full_masks:
            return StandIns._make(self, original)
        with _disable_current_modes():
            return self.known.add(torch.ones(original.shape, dtype=original.dtype, device="cpu"))


class _Real(StandIns):
    """On the CPU too, because the weights may be spread over devices."""

    def __init__(self) -> None:
        super().__init__(fake=False)

    def _make(self, original: Tensor) -> Tensor:
        if original.is_cpu:
            return super()._make(original)
        copy = original.detach().cpu().requires_grad_(original.requires_grad)
        return nn.Parameter(copy, original.requires_grad) if isinstance(original, nn.Parameter) else copy


def _trace_somehow(situation: Situation) -> Trace:
    """On fake tensors, or failing that on real ones, as the importer does."""
    for path, module in situation.model.named_modules():
        if situation.with_grad and (module._backward_hooks or module._backward_pre_hooks):
            raise InputError(
                f"The module {path!r} has a backward hook, which a scheduled module would not call. "
                "Remove it, or plan with runtime='eager'."
            )
    with torch_logs_off():
        try:
            return _trace(situation, _Fake(situation.full_masks))
        except PlacerError:
            raise
        except Exception:
            pass  # the real run raises it again if the fault is the model's
        return _trace(situation, _Real())


def _trace(situation: Situation, stand_ins: StandIns) -> Trace:
    model = situation.model
    tracer = Tracer(stand_ins, situation.with_grad, situation.autocast)
    with ExitStack() as stack:
        stack.enter_context(_modes(situation))
        stack.callback(stand_ins.restore)
        if isinstance(stand_ins, _Fake) and stand_ins.fake_mode:
            stack.enter_context(stand_ins.fake_mode)
            stack.enter_context(stand_ins.known)
        _add_sources(tracer, situation, stand_ins)
        args, kwargs = stand_ins.within((situation.args, situation.kwargs))
        stack.enter_context(borrowed(model, stand_ins.of))
        for path, module in model.named_modules():
            track(module, path, tracer.modules)
        before = [_attributes(module) for module in situation.modules]
        with tracer.watcher, tracer.custom_functions(), tracer:
            output = model(*args, **kwargs)
        stores = [
            (place, name, content)
            for place, (module, old) in enumerate(zip(situation.modules, before, strict=True))
            for name, content in _attributes(module).items()
            if name not in old or old[name] is not content
        ]
        values = {id(tensor): tracer.value_of(tensor) for _, tensor in named_tensors((output, stores))}
    if tracer.has_checkpoints and situation.with_grad:
        warnings.warn(
            f"{type(model).__name__} has gradient checkpoints, which a scheduled module does not recompute. "
            "It keeps their activations, and needs more memory than planned. Use runtime='eager' to save it.",
            PlacerWarning,
            stacklevel=2,
        )
    marks = {key: torch.empty(0, device="meta") for key in values}
    output, stores = with_tensors_replaced((output, stores), lambda tensor: marks[id(tensor)], {})
    returned = {id(marks[key]): value for key, value in values.items()}
    stored = [Store(*store) for store in stores]
    modes = situation.with_grad, situation.autocast
    return Trace(*modes, tracer.values, tracer.sources, tracer.calls, output, stored, returned)


def _add_sources(tracer: Tracer, situation: Situation, stand_ins: StandIns) -> None:
    model = situation.model
    places = {id(tensor): place for place, tensor in enumerate(situation.tensors)}
    weights = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    for pairs, is_input in ((weights, False), (situation.inputs, True)):
        for name, tensor in pairs:
            tracer.add_source(stand_ins.of(tensor), name, places[id(tensor)], is_input=is_input)
    for path, module in model.named_modules():
        for name, item in vars(module).items():
            for suffix, tensor in _held(item):
                origin = places.get(id(tensor), tensor)
                full_name = f"{path}.{name}{suffix}".removeprefix(".")
                tracer.outsiders.setdefault(id(stand_ins.of(tensor)), (full_name, origin))


def _held(item: object) -> list[tuple[str, Tensor]]:
    """The tensors of an attribute that `borrowed` replaces."""
    parts: Any = [("", item)]
    if isinstance(item, dict | list):
        parts = item.items() if isinstance(item, dict) else enumerate(item)
        parts = [(f".{key}", part) for key, part in parts]
    return [(suffix, part) for suffix, part in parts if isinstance(part, Tensor)]


def _attributes(module: nn.Module) -> dict[str, object]:
    items = {**vars(module), **module._buffers}.items()
    return {name: item for name, item in items if type(item) in PLAIN or isinstance(item, Tensor)}


@contextmanager
def _modes(situation: Situation) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(random_state_kept())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(situation.with_grad))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(autocasting(situation.autocast))
        stack.callback(torch.clear_autocast_cache)
        yield
