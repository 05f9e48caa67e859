"""From a name to a config, and from a config to a model with no weights."""

import copy
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from placer.errors import InputError, did_you_mean
from placer.extras import require
from placer.files import read_text

Config = Any
"""A `transformers.PreTrainedConfig`."""

_BUILT_IN = {
    "_attn_implementation_internal": ("eager", "sdpa", "flex_attention"),
    "_experts_implementation_internal": ("eager", "auto", "grouped_mm", "batched_mm"),
}
"""For any other implementation that a config names, transformers may fetch a kernel from the Hub."""

_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


def transformers_package() -> Any:
    return require("transformers", "A Hugging Face model")


def read_config(source: object) -> Config:
    """A fresh config, from a config, its dict, its file or folder, or a name on the Hub."""
    config = _as_written(source)
    parts = [config]
    while parts:
        part = parts.pop()
        for setting, built_in in _BUILT_IN.items():
            if getattr(part, setting, None) not in built_in:
                setattr(part, setting, None)
        parts += [inner for name in part.sub_configs if (inner := getattr(part, name, None)) is not None]
    return config


def config_text(config: Config) -> str:
    """JSON from which `read_config` makes the same config again."""
    chosen = {name: getattr(config, f"_{name}_internal", None) for name in _IMPLEMENTATIONS}
    table = config.to_dict() | {name: it for name, it in chosen.items() if it} | {"_name_or_path": ""}
    return json.dumps(table, default=str)


def _as_written(source: object) -> Config:
    transformers = transformers_package()
    if isinstance(source, transformers.PreTrainedConfig):
        return copy.deepcopy(source)
    if isinstance(source, Mapping):
        return _from_dict(source, "The config")
    name = os.fspath(source).strip().removeprefix("hf:") if isinstance(source, str | os.PathLike) else ""
    if not name:
        got = repr(source) if isinstance(source, str) else type(source).__name__
        raise InputError(
            f"Expected a model's name such as 'openai-community/gpt2', its folder, or its config, not {got}. "
            "For a model that is already built, pass model.config."
        )
    path = Path(os.path.expanduser(name))
    if path.suffix.lower() == ".gguf":
        raise InputError(f"{name} is a GGUF file, which llama.cpp runs. Import it with placer.from_gguf.")
    if os.path.exists(path) or path.suffix.lower() == ".json" or name.startswith(("/", ".", "~")):
        file = path / "config.json" if os.path.isdir(path) else path
        try:
            return _from_dict(json.loads(read_text(file), object_hook=_special_float), str(file))
        except json.JSONDecodeError as error:
            raise InputError(f"{file} is not valid JSON ({error}). Correct it there.") from error
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except ImportError as error:
        raise _lacks_library(name, error) from error
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise _brings_code(name) from error
        raise InputError(
            f"Cannot get the config of {name!r}: {first_line(error)}\nCheck the name and the connection. "
            "A gated model needs `hf auth login`. The path of a config.json works too."
        ) from error


def _special_float(table: dict[str, Any]) -> object:
    """transformers saves infinity as `{"__float__": "Infinity"}`, as in the config of any Mamba-2 layer."""
    is_special = len(table) == 1 and table.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(table["__float__"]) if is_special else table


def _from_dict(table: object, title: str) -> Config:
    classes = transformers_package().CONFIG_MAPPING
    if isinstance(table, Mapping) and "pretrained_cfg" in table:  # timm's own format
        table = {"model_type": "timm_wrapper", **table}
    kind = table.get("model_type") if isinstance(table, Mapping) else None
    if not isinstance(table, Mapping) or not isinstance(kind, str):
        raise InputError(f"{title} has no model_type. Give the config.json that comes with the model.")
    if kind not in classes and table.get("auto_map"):
        raise _brings_code(title)
    if kind not in classes:
        raise InputError(
            f"{title} is of the model_type {kind!r}, which this release of transformers lacks."
            f"{did_you_mean(kind, classes.keys())} Upgrade it, or build the model and use placer.from_torch."
        )
    try:
        return classes[kind].from_dict(copy.deepcopy(dict(table)))
    except ImportError as error:
        raise _lacks_library(title, error) from error
    except Exception as error:
        raise InputError(f"{title} is no valid {kind} config: {first_line(error)} Correct it.") from error


def _brings_code(title: str) -> InputError:
    return InputError(
        f"{title} needs code of its own, which placer never runs. If you trust that code, build the model "
        "with trust_remote_code=True, and use placer.from_torch."
    )


def _lacks_library(title: str, error: ImportError) -> InputError:
    return InputError(f"{title} needs a library that does not import. {first_line(error)}")


def model_class(config: Config) -> Any:
    """The class that the config names, or else the usual one for its kind of model."""
    transformers = transformers_package()
    for name in config.architectures or ():
        if getattr(getattr(transformers, name, None), "config_class", None) is type(config):
            return getattr(transformers, name)
    tasks = ["IMAGE_TEXT_TO_TEXT_"]
    if getattr(config, "is_encoder_decoder", False):
        tasks = ["SEQ_TO_SEQ_CAUSAL_LM_", "SPEECH_SEQ_2_SEQ_", *tasks]
    elif getattr(config, "is_decoder", False) or type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        tasks.append("CAUSAL_LM_")
    for table in (*(f"MODEL_FOR_{task}MAPPING" for task in tasks), "MODEL_MAPPING"):
        if found := getattr(transformers, table).get(type(config), None):
            return found[0] if isinstance(found, tuple) else found
    raise InputError(
        f"transformers has no model for a {type(config).__name__}. Name its class in the config's "
        "`architectures`, or build the model and use placer.from_torch."
    )


def empty_model(config: Config, dtype: torch.dtype, kind: type | None = None) -> Any:
    """The model on the meta device, with the dtypes that `from_pretrained` would give it."""
    chosen: Any = kind or model_class(config)
    try:
        with torch.device("meta"):
            model = chosen._from_config(config, dtype=dtype)
    except ImportError as error:
        raise _lacks_library(chosen.__name__, error) from error
    except Exception as error:
        raise InputError(
            f"Cannot build {chosen.__name__} from this config: {first_line(error)}\nCheck the config."
        ) from error
    kept = {*(model._keep_in_fp32_modules_strict or ())}
    kept |= {*(model._keep_in_fp32_modules or ())} if dtype == torch.float16 else set()
    for name, weight in model.named_parameters():
        if any(f".{part}." in f".{name}." for part in kept):
            weight.data = weight.data.float()
    return model


def first_line(error: BaseException | None) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return " ".join(lines[: 1 + lines[0].endswith(":")]).rstrip(".") + "."


@contextmanager
def transformers_logs_off() -> Iterator[None]:
    """Silence transformers' warnings, which are about running the model for real.

    It imports torchao wherever that is installed, and so the warnings of that import are silenced too.
    """
    own = transformers_package().logging.get_logger()
    levels = {it: it.level for it in (own, *map(logging.getLogger, ("torchao", "torch.utils")))}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
