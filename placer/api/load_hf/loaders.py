"""Plans a transformers model, and then loads it: through `apply`, or through a device map."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import torch

from placer.api.apply import apply
from placer.api.place import place
from placer.api.plan import Plan
from placer.api.recording import checked_inputs
from placer.errors import InputError, NoFitError, PlacerWarning, format_bytes
from placer.files import PathLike
from placer.importers.hf import from_hf
from placer.importers.hf.configs import empty_model, first_line, model_class, transformers_logs_off
from placer.importers.hf.hub import Source
from placer.importers.hf.lora import base_name, with_planned_adapters
from placer.importers.hf.schemes import Scheme
from placer.machine.machine import Machine
from placer.runtime import checks
from placer.runtime.eager.generating import generate_as_planned
from placer.runtime.held import weight_homes
from placer.runtime.weights import loading
from placer.runtime.weights.checkpoints import Checkpoint, open_checkpoint
from placer.runtime.weights.quantized import mark_loadable, quantizing_bytes
from placer.search.offload.dispatch import map_devices

NEW_TOKENS = 128


@dataclass(frozen=True)
class Job:
    source: Source
    machine: Machine | PathLike | None
    rename: Mapping[str, str] | None
    for_import: dict[str, Any]
    for_place: dict[str, Any]
    saved: Plan | None

    def empty_model(self, dtype: torch.dtype, scheme: Scheme | None) -> Any:
        training = self.saved.graph.training if self.saved else bool(self.for_import.get("training"))
        with transformers_logs_off():
            model = empty_model(copy.deepcopy(self.source.config), dtype).train(training)
        with warnings.catch_warnings(action="ignore", category=PlacerWarning):  # `from_hf` gives them
            mark_loadable(model, scheme)
        return model

    def plan(self, model: Any, **options: Any) -> Plan:
        """One whose devices are here, which is worth knowing before a long download."""
        if (plan := self.saved) is None:
            generates: dict[str, Any] = (
                {"new_tokens": NEW_TOKENS} if model.can_generate() and not model.training else {}
            )
            graph = from_hf(self.source.config, **generates | self.for_import)
            graph = replace(graph, name=PurePath(self.source.name).name or graph.name)
            plan = place(*checked_inputs(graph, self.machine), **self.for_place | options)
        checks.check_devices(plan._record, checks.renamed_devices(plan.machine, self.rename))
        return plan

    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.source.name, may_download=True, **self.source.hub)


def load_placed(job: Job, dtype: torch.dtype, scheme: Scheme | None, stored: object = None) -> Any:
    """`stored` is the checkpoint's `quantization_config`, if the model's own config has lost it."""
    model, name = job.empty_model(dtype, scheme), job.source.name
    if job.saved:
        names = (base_name(names[0]) for names in job.saved.graph.weights.names)
        if not any(it.startswith(f"{model.base_model_prefix}.") for it in names) and not model.can_generate():
            model = _without_head(job, model, dtype, scheme)
        checks.check_model(with_planned_adapters(copy.deepcopy(model), job.saved.graph), job.saved.graph)
    plan = job.plan(model)
    if plan._record.on_disk and stored:
        raise InputError(
            "The plan leaves weights on the disk, but they have to be converted as they load. Leave the disk "
            "out of the machine."
        )
    checkpoint = job.checkpoint()
    if not (job.saved or model.training or model.can_generate()) and loading.lacks_head(model, checkpoint):
        warnings.warn(
            f"{name} has no weights for the head of the {type(model).__name__} that its config names, so "
            f"it is loaded as a {type(model.base_model).__name__}.",
            PlacerWarning,
            stacklevel=3,
        )
        model = _without_head(job, model, dtype, scheme)
        plan = job.plan(model)
    staged_bytes = loading.staging_bytes(model, checkpoint) + quantizing_bytes(model)
    if not job.saved and loading.host_shortfall_bytes(plan._record, staged_bytes):
        try:
            plan = place(plan.graph, _with_cpu_reserved(plan.machine, staged_bytes), **job.for_place)
        except NoFitError as error:
            raise NoFitError(
                f"The model fits once loaded, but converting its weights takes {format_bytes(staged_bytes)} "
                f"more on the CPU. With that set aside:\n{error}"
            ) from None
    model.config.name_or_path = model.name_or_path = name
    if stored:
        model.config.quantization_config = stored
    placed: Any
    if _has_adapters(plan):
        placed = _with_adapters(model, plan, checkpoint, job.rename)
    else:
        placed = apply(model, plan, rename=job.rename, checkpoint=checkpoint.name)
    placed.placer_plan = plan
    return placed


def _has_adapters(plan: Plan) -> bool:
    return any(base_name(name) != name for name in plan.weights)


def _without_head(job: Job, model: Any, dtype: torch.dtype, scheme: Scheme | None) -> Any:
    job.source.config.architectures = [type(model.base_model).__name__]
    return job.empty_model(dtype, scheme)


def _with_adapters(model: Any, plan: Plan, checkpoint: Checkpoint, rename: Mapping[str, str] | None) -> Any:
    """peft chooses its layers by those that the loader has made, so the adapters come after the weights."""
    record, devices = plan._record, checks.renamed_devices(plan.machine, rename)
    checks.check_memory(model, record, devices)
    loading.check_loading(model, record, checkpoint)
    homes = {base_name(it): checks.torch_device(devices[home]) for it, home in weight_homes(record).items()}
    loading.load_weights(model, checkpoint, homes, record.graph)
    return apply(with_planned_adapters(model, plan.graph).train(model.training), plan, rename=rename)


def load_dispatched(job: Job, dtype: torch.dtype, method: str) -> Any:
    """placer cannot move the layers of this format, so transformers places them by the plan's device map."""
    if job.for_import.get("lora") or (job.saved and _has_adapters(job.saved)):
        raise InputError(
            f"transformers runs a {method} model itself. Leave lora out and add the adapters with peft, or "
            "load the unquantised model with dtype='int4'."
        )
    plan = job.plan(job.empty_model(dtype, None), target="device-map")
    names, indices = checks.renamed_devices(plan.machine, job.rename), map_devices(plan.machine)
    device_map = {key: str(checks.torch_device(names[indices[it]])) for key, it in plan.device_map().items()}
    folder, config = job.checkpoint().name, job.source.config
    try:
        model = model_class(config).from_pretrained(
            folder, config=config, dtype=dtype, device_map=device_map, use_safetensors=True, use_kernels=False
        )
    except (ImportError, OSError, ValueError) as error:
        raise InputError(
            f"transformers cannot load the {method} weights in {folder}: {first_line(error)}"
        ) from error
    generate_as_planned(model, plan.graph)
    model.placer_plan = plan
    return model


def _with_cpu_reserved(machine: Machine, staged_bytes: int) -> Machine:
    cpu = next(device for device in machine.devices if device.is_cpu)
    smaller = replace(cpu, reserved_bytes=cpu.reserved_bytes + staged_bytes)
    return replace(machine, devices=tuple(smaller if device is cpu else device for device in machine.devices))
