"""`from_torch`: checks its arguments, records one step, and explains what went wrong."""

import logging
import os
import random
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from placer.errors import InputError, PlacerError, PlacerWarning, some_of
from placer.files import PathLike
from placer.graph.builder import GraphBuilder, collector_paused
from placer.graph.graph import Graph
from placer.graph.quantize import quantize
from placer.graph.resident import note_resident
from placer.graph.training import Optimizer, add_training_step, optimizer_named
from placer.importers.torch.exported import RecordableProgram, load_program
from placer.importers.torch.footprint import Footprint
from placer.importers.torch.loss import Loss, check_scalar, default_loss
from placer.importers.torch.module import RecordableModule
from placer.importers.torch.proxies import Proxies
from placer.importers.torch.recording.known_values import MaskKeepingProxies
from placer.importers.torch.recording.recorder import Recorder
from placer.importers.torch.tensors import named_tensors
from placer.torch_compat import FAKE_TENSOR_LIMITS, FAKE_TENSOR_LOGGER, without_script_fusion


class Recordable(Protocol):
    """A model with its example inputs."""

    @property
    def name(self) -> str: ...

    def tensors(self) -> list[Tensor]:
        """Its weights and inputs."""

    def run(self, recorder: Recorder) -> AbstractContextManager[object]:
        """Record the forward pass and give its output. The backward pass runs inside the context."""


@dataclass(frozen=True)
class _Step:
    training: bool
    loss: Loss
    optimizer: Optimizer | None
    autocast: torch.dtype | None


def from_torch(
    model: nn.Module | ExportedProgram | PathLike,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    training: bool = False,
    loss: Loss | None = None,
    optimizer: str | type[torch.optim.Optimizer] | None = "adam",
    autocast: torch.dtype | None = None,
) -> Graph:
    """The graph of `model(*args, **kwargs)`, with an op for each torch call. The model is left as it was.

    `model` is a module on any device, meta too, an `fx.GraphModule`, an `ExportedProgram` or a `.pt2`
    file's path; the last two need no inputs. `training` adds the backward pass of `loss(output)`, by
    default `output.loss` or else the sum of the outputs, and the update by `optimizer`, if it is not None.
    `autocast` is the dtype of mixed precision. The model runs for real only if its code needs values.
    """
    if loss is not None and not callable(loss):
        raise InputError(f"loss= must be a function from the model's output to a scalar, not {loss!r}.")
    if autocast not in (None, torch.float16, torch.bfloat16):
        raise InputError(f"autocast= must be torch.float16, torch.bfloat16 or None, not {autocast!r}.")
    step = _Step(bool(training), default_loss if loss is None else loss, _optimizer(optimizer), autocast)
    with torch_logs_off():
        recordable = _recordable(model, args, kwargs)
        graph, unknown = _record_or_explain(recordable, step)
    if unknown:
        warnings.warn(
            f"{recordable.name} uses ops with no cost rule, whose times are estimated from their tensors' "
            f"sizes: {', '.join(unknown)}.",
            PlacerWarning,
            stacklevel=2,
        )
    if training and isinstance(model, nn.Module):
        lists = [path for path, it in model.named_modules() if type(it).forward is nn.Module.forward]
        graph = replace(graph, facts={**(graph.facts or {}), "module_lists": lists})
    if isinstance(model, nn.Module | ExportedProgram):
        note_resident(graph, Footprint(model))
    return graph


def _recordable(model: object, args: object, kwargs: object) -> Recordable:
    if isinstance(args, Mapping):
        raise InputError("args= is a mapping. Pass named inputs as kwargs=, or one dict input as args=(it,).")
    if isinstance(args, Tensor | nn.utils.rnn.PackedSequence):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise InputError(
            f"args= must be a tuple of the model's inputs or a tensor, not {type(args).__name__}."
        )
    kwargs = {} if kwargs is None else kwargs
    if not isinstance(kwargs, Mapping):
        raise InputError(f"kwargs= must map input names to values, not be a {type(kwargs).__name__}.")
    if isinstance(model, str | os.PathLike):
        return RecordableProgram(load_program(model), Path(model).stem, args, kwargs)
    if isinstance(model, ExportedProgram):
        return RecordableProgram(model, "ExportedProgram", args, kwargs)
    if isinstance(model, nn.Module):
        return RecordableModule(model, args, kwargs)
    got = f"the class {model.__name__} itself" if isinstance(model, type) else type(model).__name__
    raise InputError(f"Expected an nn.Module, an ExportedProgram or a .pt2 file's path, not {got}.")


def _optimizer(optimizer: object) -> Optimizer | None:
    if optimizer is None:
        return None
    if isinstance(optimizer, str):
        return optimizer_named(optimizer)
    if isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer):
        own = (base for base in optimizer.__mro__[:-2] if base.__module__.startswith("torch.optim"))
        return optimizer_named(next(own, optimizer).__name__)
    raise InputError(
        f"optimizer= must be a name such as 'adam', a class such as torch.optim.AdamW, or None, "
        f"not an instance of {type(optimizer).__name__}."
    )


def _record_or_explain(recordable: Recordable, step: _Step, *, fake: bool = True) -> tuple[Graph, list[str]]:
    """Record on fake tensors or, if that fails and the model has values, on real ones."""
    try:
        with collector_paused() if fake else nullcontext():  # until the recorder's many objects are garbage
            return _built(_record(recordable, step, fake=fake))
    except PlacerError:
        raise
    except Exception as error:
        if not fake or any(tensor.is_meta for tensor in recordable.tensors()):
            raise _explained(error, recordable, has_values=not fake) from error
    return _record_or_explain(recordable, step, fake=False)


def _record(recordable: Recordable, step: _Step, *, fake: bool) -> Recorder:
    builder = GraphBuilder(recordable.name, "torch", returns_outputs=True)
    recorder = Recorder(
        builder, MaskKeepingProxies() if fake else Proxies(fake=False), training=step.training
    )
    devices = {"cpu"} if fake else {"cpu"} | {tensor.device.type for tensor in recordable.tensors()}
    with ExitStack() as stack:
        stack.enter_context(random_state_kept())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(step.training))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(without_script_fusion())
        if torch.get_default_device().type not in devices:
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(recorder.session())
        precision = stack.enter_context(ExitStack())
        for device in devices:
            precision.enter_context(torch.autocast(device, step.autocast, enabled=step.autocast is not None))
        output = stack.enter_context(recordable.run(recorder))
        for _, tensor in named_tensors(output):
            builder.add_output(recorder.read(tensor))
        recorder.lifetimes.hold_survivors()
        if step.training:
            recorder.start_loss()
            with recorder:
                loss = step.loss(output)
            seed = recorder.finish_loss(check_scalar(loss))
            precision.close()
            recorder.lifetimes.discount_fused_saves()
            backwards = recorder.tape.run(loss, recorder.watcher)
            seeds = [seed] if loss.requires_grad else []
            add_training_step(builder, backwards, seeds, step.optimizer, holds_unused=True)
            recorder.tape.hold_kept()
    return recorder


def _built(recorder: Recorder) -> tuple[Graph, list[str]]:
    """The graph, and the names of the ops that have no cost rule."""
    graph = quantize(recorder.builder.build(), recorder.formats)
    code = {
        "custom_functions": sorted(recorder.custom_functions),
        "needs_values": not recorder.proxies.fake_mode,
    }
    if found := {topic: fact for topic, fact in code.items() if fact}:
        graph = replace(graph, facts={**(graph.facts or {}), **found})
    return graph, sorted(recorder.watcher.unknown)


def _explained(error: Exception, recordable: Recordable, *, has_values: bool) -> InputError:
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(ours) and Path(frame.filename).name != "contextlib.py"
    ]
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    if isinstance(error, FAKE_TENSOR_LIMITS):
        return InputError(
            f"{recordable.name} needs its tensors' values{where} ({some_of(map(str, error.args))}), and "
            "tensors on the meta device have none. Pass the model and its inputs on a real device, such as "
            "the CPU."
        )
    remedy = "Check that the model, and any loss, run on these example inputs."
    if not has_values:
        remedy += " If they do, they need values: pass them on a real device instead of meta."
    return InputError(f"Running {recordable.name} raised {type(error).__name__}{where}: {error}\n{remedy}")


@contextmanager
def random_state_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def torch_logs_off() -> Iterator[None]:
    """Silence the torch loggers that print a traceback before raising an error that we handle."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, (FAKE_TENSOR_LOGGER, "torch.export")):
            stack.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        yield
