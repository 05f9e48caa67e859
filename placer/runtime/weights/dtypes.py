"""Refuses a checkpoint that transformers would load in other dtypes than the model was planned in."""

import copy
from typing import Any

import torch

from placer.errors import InputError, some_of
from placer.graph.quantize import BITSANDBYTES
from placer.importers.hf.configs import empty_model, transformers_logs_off
from placer.importers.hf.quantization import stored_settings
from placer.importers.hf.schemes import stored_scheme
from placer.importers.torch.quantized_tensors import is_quantized
from placer.runtime.weights.checkpoints import Checkpoint


def check_dtypes(model: Any, checkpoint: Checkpoint) -> None:
    if (settings := stored_settings(model.config)) and stored_scheme(settings).quantizer == BITSANDBYTES:
        _check_stored(model.dtype, checkpoint)
    _check_mixed(model)


def _check_stored(dtype: torch.dtype, checkpoint: Checkpoint) -> None:
    """The loader of bitsandbytes leaves the plain matrices in the files' dtype."""
    stored = {
        _name(it.dtype)
        for key, it in checkpoint.tensors.items()
        if it.dtype
        and len(it.shape) > 1
        and key.endswith(".weight")
        and f"{key}.absmax" not in checkpoint.tensors
    }
    if stored and _name(dtype) not in stored:
        raise InputError(
            f"{checkpoint.name} has its unquantised weights in {min(stored)}, and transformers does not "
            f"convert them to {_name(dtype)}. Plan with dtype={min(stored)!r}."
        )


def _check_mixed(model: Any) -> None:
    """`from_pretrained` takes one dtype, and departs from it only where the model's class says so."""
    dtype = model.dtype
    others = {
        name: weight.dtype
        for name, weight in model.named_parameters()
        if weight.is_floating_point() and weight.dtype != dtype and not is_quantized(weight)
    }
    if not others:
        return
    with transformers_logs_off():
        loaded = empty_model(copy.deepcopy(model.config), dtype, type(model))
    if changed := [name for name, it in loaded.named_parameters() if others.get(name, it.dtype) != it.dtype]:
        raise InputError(
            f"transformers would convert {some_of(changed)} to {_name(dtype)} as it loads. Build the model "
            "in one dtype, or load its weights first and leave checkpoint= out."
        )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
