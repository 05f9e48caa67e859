"""What loading a transformers model has to add for the weights of bitsandbytes and torchao."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from placer.errors import InputError, format_bytes, some_of
from placer.extras import require
from placer.graph.graph import Graph
from placer.graph.quantize import BITSANDBYTES, BITSANDBYTES_4BIT, TORCHAO, Format, quantized_weights
from placer.importers.hf.configs import transformers_package
from placer.importers.hf.quantization import mark_quantized, nothing_quantized, planned_dtype, stored_settings
from placer.importers.hf.schemes import Scheme
from placer.importers.torch.formats import MARKS, formats_of
from placer.importers.torch.quantized_layers import layers_of
from placer.importers.torch.quantized_tensors import is_quantized

_LOADERS_ATTRIBUTES = {"hf_quantizer", "is_quantized", "quantization_method"}
_LOADERS_ATTRIBUTES |= {"is_loaded_in_4bit", "is_loaded_in_8bit"}

QUANTIZING_BYTES = 20
"""The temporaries for each value of a weight while bitsandbytes quantises it on a CPU, from its source."""


def expect_quantized(model: Any, graph: Graph) -> None:
    """Mark an empty transformers model with the formats that its checkpoint will give it under this graph."""
    if all(weight.is_meta for weight in model.parameters()) and quantized_weights(graph).any():
        mark_loadable(model, planned_dtype(graph, model.config)[1])


def mark_loadable(model: Any, scheme: Scheme | None) -> None:
    """`mark_quantized`, for a model that is about to get its weights."""
    if scheme is None:
        return
    if scheme.quantizer not in (BITSANDBYTES, TORCHAO):
        raise InputError(
            f"placer can move and run the weights of bitsandbytes and torchao, but not those of "
            f"{scheme.quantizer}. placer.load_hf hands such a checkpoint to transformers' own loader."
        )
    require(scheme.quantizer, "A quantised model")
    if scheme.needs and find_spec(scheme.needs) is None:
        raise InputError(f"torchao runs this checkpoint's format with {scheme.needs}. Install that package.")
    mark_quantized(model, scheme)
    if not formats_of(model) and not stored_settings(model.config):
        raise InputError(f"{nothing_quantized(model, scheme)} Leave the dtype out, or use a GGUF file.")
    if stacks := [it for it in map(model.get_parameter, formats_of(model)) if it.dim() == 3]:
        raise InputError(
            f"The experts of {type(model).__name__} are stacked in single tensors, which transformers cannot "
            f"quantise with {scheme.quantizer}: they would keep their "
            f"{format_bytes(sum(it.nbytes for it in stacks))}. Leave the dtype out, so that experts are "
            "offloaded, or use a checkpoint whose experts are quantised, such as a GGUF file."
        )


def quantizing_bytes(model: Any) -> int:
    """The most host memory that quantising one weight takes, if the checkpoint is a plain one."""
    names = () if stored_settings(model.config) else formats_of(model)
    return QUANTIZING_BYTES * max((model.get_parameter(name).numel() for name in names), default=0)


def loader_arguments(model: Any) -> dict[str, Any]:
    """For `from_pretrained`. Without a device map, bitsandbytes' loader would take the first GPU."""
    if stored_settings(model.config):
        return {"device_map": {"": "cpu"}}
    if (stored := next(iter(formats_of(model).values()), None)) is None:
        return {}
    settings = transformers_package().BitsAndBytesConfig(
        load_in_4bit=stored.kernel == BITSANDBYTES_4BIT,
        load_in_8bit=stored.kernel != BITSANDBYTES_4BIT,
        bnb_4bit_quant_type="fp4" if stored.dtype == "fp4" else "nf4",
        bnb_4bit_compute_dtype=model.dtype,
    )
    return {"device_map": {"": "cpu"}, "quantization_config": settings}


def take_layers(model: Any, loaded: Any) -> None:
    """Give the model the layers that the loader has put in the place of linear ones, and its settings."""
    if not hasattr(loaded, "hf_quantizer"):
        vars(model.config).pop("quantization_config", None)  # the loader has converted the weights to floats
        return
    if plain := [name for name in formats_of(model) if not is_quantized(loaded.get_parameter(name))]:
        raise InputError(
            f"The config says that {some_of(plain)} would be quantised, but the loader left that plain. Load "
            "the model with from_pretrained, and plan it with placer.from_torch."
        )
    for path, layer in layers_of(loaded).items():
        model.set_submodule(path, layer.train(model.training))
    for module in model.modules():
        vars(module).pop(MARKS, None)
    vars(model).update({name: it for name, it in vars(loaded).items() if name in _LOADERS_ATTRIBUTES})
    model.config.quantization_config = loaded.config.quantization_config


def make_up_quantized(model: Any, scheme: Scheme | None) -> None:
    """Give a model on the meta device real quantised layers with random values, so that it can be timed."""
    mark_loadable(model, scheme)
    for path, module in list(model.named_modules()):
        marks: Mapping[str, Format] = vars(module).pop(MARKS, {})
        if scheme is not None and marks:
            nn.init.normal_(module.to_empty(device="cpu").weight, std=module.weight.shape[-1] ** -0.5)
            if getattr(module, "bias", None) is not None:
                nn.init.zeros_(module.bias)
            if scheme.quantizer == TORCHAO:
                _with_torchao(module, stored_settings(model.config), scheme)
            else:
                model.set_submodule(path, _with_bitsandbytes(module, scheme))
    if scheme is not None and scheme.quantizer == BITSANDBYTES:
        vars(model)[f"is_loaded_in_{scheme.bits:g}bit"] = True  # peft chooses its layers by this


def _with_bitsandbytes(plain: nn.Linear, scheme: Scheme) -> nn.Module:
    library, sizes = require(BITSANDBYTES, "A quantised model").nn, (plain.in_features, plain.out_features)
    with torch.device("meta"):
        if scheme.bits == 8:
            layer = library.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=6.0)  # as transformers'
            weight = library.Int8Params(plain.weight.data, requires_grad=False)
        else:
            layer = library.Linear4bit(*sizes, compute_dtype=plain.weight.dtype)
            weight = library.Params4bit(
                plain.weight.data,
                compress_statistics=bool(scheme.table_bytes),
                quant_type="fp4" if scheme.is_float else "nf4",
            )
    layer.weight, layer.bias = weight.to("cpu"), plain.bias
    quantized: nn.Module = layer
    return quantized


def _with_torchao(module: nn.Module, settings: Mapping[str, Any], scheme: Scheme) -> None:
    try:
        if scheme.by_name:
            raise ValueError("its config names a format for each layer")
        config = transformers_package().TorchAoConfig.from_dict(dict(settings)).get_apply_tensor_subclass()
        require("torchao.quantization", "A quantised model").quantize_(module, config)
    except (AssertionError, ImportError, RuntimeError, ValueError) as error:
        raise InputError(
            f"torchao cannot make up weights of this format on the CPU: {error}. Load the model, and give it "
            "to placer.check."
        ) from error
