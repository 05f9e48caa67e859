"""Fills a module from a checkpoint one weight at a time, each straight at its home."""

import copy
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registry

from placer.errors import InputError, PlacerError, PlacerWarning, format_bytes, some_of
from placer.files import read_json
from placer.graph.graph import Graph
from placer.importers.hf.configs import first_line, transformers_logs_off
from placer.importers.torch.formats import formats_of
from placer.importers.torch.quantized_tensors import copied_to, is_bitsandbytes
from placer.runtime.checks import free_bytes
from placer.runtime.held import Slot, slots_of, tied_slots
from placer.runtime.weights.checkpoints import INDEX, WHOLE, Checkpoint, opened
from placer.runtime.weights.disk.install import unread_tensors
from placer.runtime.weights.dtypes import check_dtypes
from placer.runtime.weights.quantized import loader_arguments, take_layers
from placer.runtime.weights.unused import unused_weights
from placer.simulator.record import PlanRecord
from placer.torch_compat import relink_flat_weights

CPU = torch.device("cpu")
_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"

Homes = Mapping[str, torch.device]
Unread = dict[str, Tensor] | None


def is_pretrained(model: nn.Module) -> bool:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(model, transformers.PreTrainedModel)


def lacks_head(model: Any, checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint is of the bare encoder, as it is for some whose config names a task."""
    base = model.base_model
    has_head = is_pretrained(base) and base.num_parameters() < model.num_parameters()
    return has_head and all(hasattr(base, key.partition(".")[0]) for key in checkpoint.tensors)


def staging_bytes(model: nn.Module, checkpoint: Checkpoint) -> int:
    """The most host memory that converting one weight takes. One that needs no conversion is only mapped."""
    shapes = {stored.shape for stored in checkpoint.tensors.values()}
    dtypes = {
        stored.dtype for stored in checkpoint.tensors.values() if stored.dtype and len(stored.shape) > 1
    }
    # A shape that the files lack is put together from parts: they are stacked, and the stacks joined.
    sizes = (
        weight.nbytes * (bool(dtypes - {weight.dtype}) + 2 * (tuple(weight.shape) not in shapes))
        for weight in model.parameters()
    )
    return max(sizes, default=0)


def host_shortfall_bytes(record: PlanRecord, staged_bytes: int) -> int:
    """By how much loading would overflow the plan's CPUs. An accelerator only ever holds its own weights."""
    if record.on_disk:  # then weights are converted a little at a time
        return 0
    cpus = [device for device in record.machine.devices if device.is_cpu]
    room_bytes = sum(device.memory_bytes for device in cpus)
    return max(_host_weight_bytes(record) + staged_bytes - room_bytes, 0) if cpus else 0


def _host_weight_bytes(record: PlanRecord) -> int:
    graph, devices = record.graph, record.machine.devices
    on_host = [devices[home].is_cpu for home in record.weight_devices]
    return int((graph.tensors.size_bytes[graph.weights.tensor] * on_host).sum())


def check_loading(model: nn.Module, record: PlanRecord, checkpoint: Checkpoint) -> None:
    if record.on_disk:
        return
    staged_bytes = staging_bytes(model, checkpoint)
    held_bytes = sum(weight.nbytes for weight in model.parameters() if weight.is_cpu)
    new_bytes = max(_host_weight_bytes(record) - held_bytes, 0) + staged_bytes
    short_bytes = max(host_shortfall_bytes(record, staged_bytes), new_bytes - (free_bytes(CPU) or 0))
    if short_bytes > 0:
        raise InputError(
            f"Loading converts weights on the CPU, which takes up to {format_bytes(staged_bytes)} beside "
            f"those that stay there: {format_bytes(short_bytes)} too much. Plan with that much less CPU "
            "memory, or save the checkpoint in the model's dtype."
        )


def load_weights(
    model: nn.Module, checkpoint: Checkpoint, homes: Homes, graph: Graph, *, lazily: bool = False
) -> None:
    """The model's tensors are replaced as the new ones arrive, so no weight is held twice for long.

    With `lazily`, those whose home is the CPU are not read yet, and `leave_on_disk` has to follow.
    """
    unread = unread_tensors({it.file for it in checkpoint.tensors.values()}) if lazily else None
    with torch.inference_mode(False), torch.no_grad(), torch.device(CPU):
        if is_pretrained(model):
            _through_transformers(model, checkpoint, homes, graph, unread)
        else:
            _by_name(model, checkpoint, homes, unread)
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            relink_flat_weights(layer)


def _tied_slots(model: nn.Module) -> dict[str, list[Slot]]:
    return {slot.name: tied for tied in tied_slots(slots_of(model)) for slot in tied}


def _put(tied: list[Slot], value: Tensor) -> None:
    old = tied[0].tensor
    if isinstance(old, nn.Parameter):
        value = value if isinstance(value, nn.Parameter) else nn.Parameter(value, old.requires_grad)
        value.requires_grad_(old.requires_grad)
    for slot in tied:
        slot.put(value)


def _by_name(model: nn.Module, checkpoint: Checkpoint, homes: Homes, unread: Unread) -> None:
    if quantized := formats_of(model):
        raise InputError(
            f"Only transformers can load quantised weights such as {next(iter(quantized))}. Call "
            "model.load_state_dict, and leave checkpoint= out."
        )
    slots, stored, saved = _tied_slots(model), checkpoint.tensors, set(model.state_dict())
    for name, tied in slots.items():
        names, shape = {slot.name for slot in tied}, tuple(tied[0].tensor.shape)
        if name in stored and stored[name].shape != shape:
            raise _mismatch(model, checkpoint, f"{name} is {stored[name].shape} there and {shape} here")
        if name in saved and names.isdisjoint(stored):
            raise _mismatch(model, checkpoint, f"it lacks {name}")
        if tied[0].tensor.is_meta and names.isdisjoint(stored):
            raise InputError(
                f"{name} is on the meta device, and checkpoints do not hold it. Build the model within "
                "accelerate.init_empty_weights(), which keeps the values of buffers."
            )
    if unexpected := [key for key in stored if key not in slots]:
        raise _mismatch(model, checkpoint, f"the model has no {some_of(unexpected)}")
    for key, entry in stored.items():
        with opened(entry.file) as stream:
            value = unread[key] if unread else stream.get_tensor(key)
            value = value.to(slots[key][0].tensor.dtype, copy=homes.get(key, CPU) == CPU)
            _put(slots[key], value.to(homes.get(key, CPU)))


def _through_transformers(
    model: Any, checkpoint: Checkpoint, homes: Homes, graph: Graph, unread: Unread
) -> None:
    """Load a second model with `from_pretrained`, which alone knows how to rename, join and cast weights."""
    check_dtypes(model, checkpoint)
    config, slots = copy.deepcopy(model.config), _tied_slots(model)
    if checkpoint.entry.name not in (WHOLE, INDEX):
        config.transformers_weights = checkpoint.entry.name
    try:
        with transformers_logs_off(), _diverted(type(model), slots, homes):
            twin, report = type(model).from_pretrained(
                None if unread else checkpoint.name,
                state_dict=unread,
                generation_config=_generation_config(model, checkpoint) if unread else None,
                config=config,
                dtype=model.dtype,
                use_safetensors=True,
                trust_remote_code=False,
                use_kernels=False,  # those are code from the Hub too
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that the report names them
                **loader_arguments(model),
            )
    except (PlacerError, torch.OutOfMemoryError):
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise _mismatch(model, checkpoint, first_line(error).rstrip(".")) from error
    for name, there, here in sorted(report["mismatched_keys"]):
        raise _mismatch(model, checkpoint, f"{name} is {tuple(there)} there and {tuple(here)} here")
    if missing := set(report["missing_keys"]):
        if needed := missing - unused_weights(graph):
            raise _mismatch(model, checkpoint, f"it lacks {some_of(sorted(needed))}")
        warnings.warn(
            f"{checkpoint.name} lacks {some_of(sorted(missing))}. No output of the planned step depends on "
            "that, so it is newly initialised, as from_pretrained does. Train it before any other use.",
            PlacerWarning,
            stacklevel=5,
        )
    take_layers(model, twin)
    loaded, slots = slots_of(twin), _tied_slots(model)
    for name in loaded.keys() & slots.keys():
        if loaded[name].tensor is not loaded[slots[name][0].name].tensor and loaded[name].kind == "parameter":
            raise _mismatch(model, checkpoint, f"{name} is tied to {slots[name][0].name} only in the model")
        _put(slots[name], loaded[name].tensor)
    for attribute in ("generation_config", "_weight_conversions"):  # `save_pretrained` undoes the conversions
        if hasattr(twin, attribute):
            setattr(model, attribute, getattr(twin, attribute))


def _generation_config(model: Any, checkpoint: Checkpoint) -> Any:
    """`from_pretrained` reads none if it is given the tensors."""
    from transformers import GenerationConfig

    if model.can_generate():
        with suppress(OSError):
            return GenerationConfig.from_pretrained(checkpoint.name)
        with suppress(InputError):  # older checkpoints have these settings in the model's config
            return GenerationConfig.from_model_config(
                read_json(checkpoint.entry.with_name("config.json"), dict)
            )
    return None


@contextmanager
def _diverted(kind: type, slots: Mapping[str, list[Slot]], homes: Homes) -> Iterator[None]:
    """Send each parameter of this thread's next `kind` of model to its home, as soon as it has values.

    A `device_map` would convert weights on the accelerators, where the plan has left no room for that.
    """
    thread = threading.get_ident()
    twins: list[nn.Module] = []
    paths: dict[nn.Module, str] = {}

    def notice(parent: nn.Module, *_: object) -> None:
        if not twins and type(parent) is kind and threading.get_ident() == thread:
            twins.append(parent)

    def divert(module: nn.Module, key: str, weight: nn.Parameter) -> Any:
        if not twins or weight.is_meta or threading.get_ident() != thread:
            return None
        if module not in paths:
            paths.update({part: path for path, part in twins[0].named_modules()})
        name = f"{paths.get(module, '?')}.{key}".removeprefix(".")
        # What is missing from the files is not marked, and must not replace the model's values.
        if name not in homes or not getattr(weight, "_is_hf_initialized", False):
            return None
        if weight.device != homes[name]:
            moved: Any = copied_to(weight, homes[name])
            weight = moved if is_bitsandbytes(moved) else nn.Parameter(moved, weight.requires_grad)
            vars(weight)["_is_hf_initialized"] = True
        _put(slots[name], weight)
        return weight

    with ExitStack() as stack:
        stack.callback(registry.register_module_module_registration_hook(notice).remove)
        stack.callback(registry.register_module_parameter_registration_hook(divert).remove)
        if _ONE_AT_A_TIME not in os.environ:  # its threads would read ahead without limit
            os.environ[_ONE_AT_A_TIME] = "1"
            stack.callback(os.environ.pop, _ONE_AT_A_TIME, None)
        yield


def _mismatch(model: nn.Module, checkpoint: Checkpoint, cause: str) -> InputError:
    return InputError(
        f"{checkpoint.entry} is no checkpoint of this {type(model).__name__}: {cause}. "
        "Give the one that was saved from this model."
    )
