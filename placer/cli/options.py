"""The arguments that several subcommands take, and how their text becomes values."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from typer import Argument, Option

from placer.errors import InputError
from placer.files import check_writable, read_text

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="x.onnx, x.pt2, hf:NAME, a saved graph or plan, or file.py:function, which returns a module "
        "and its example inputs.",
    ),
]
MachineSpec = Annotated[
    str | None,
    Option(
        "--machine",
        metavar="SPEC",
        help='A spec such as "2x rtx4090 + cpu", or a TOML file. Default: a saved plan\'s, or this machine.',
    ),
]
PlanPath = Annotated[str | None, Option("-o", "--output", metavar="FILE", help="Save the plan as JSON.")]
Train = Annotated[
    bool | None, Option("--train/--no-train", help="Add the backward pass and the optimizer's update.")
]
Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="NAME=SIZES",
        help="An ONNX input's shape (input_ids=8x128) or a dimension's size (batch=8). Repeatable.",
    ),
]
OptimizerName = Annotated[
    str | None,
    Option(
        "--optimizer",
        metavar="NAME",
        help="For PyTorch training: adam (the default), adamw, sgd, momentum, adagrad, rmsprop or none.",
    ),
]
Dtype = Annotated[
    str | None,
    Option(
        "--dtype",
        metavar="NAME",
        help="Convert the model to float32, bfloat16 or float16; hf:NAME also takes int8 and int4.",
    ),
]
Autocast = Annotated[
    str | None, Option("--autocast", metavar="NAME", help="Use mixed precision, with bfloat16 or float16.")
]
Objective = Annotated[
    str | None,
    Option("--objective", metavar="NAME", help="latency (the default), or a pipeline's throughput."),
]
Runtime = Annotated[
    str | None,
    Option(
        "--runtime",
        metavar="NAME",
        help="eager (the default), scheduled or ideal (the default for graphs from networkx).",
    ),
]
Margin = Annotated[
    str | None,
    Option(
        "--margin", metavar="SIZE", help="Memory to keep free on each device, as in 10% or 1GiB. Default: 5%."
    ),
]
ProfilePath = Annotated[
    str | None,
    Option("--profile", metavar="FILE", help="Op times from `placer profile`, in place of the estimates."),
]
Ray = Annotated[
    str | None,
    Option("--ray", metavar="[ADDRESS]", help="Spread the work with Ray: HOST:PORT, auto, or this machine."),
]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a summary.")]


def check_ray(address: str | None) -> None:
    """Before the model is read."""
    from placer.cluster import check_address

    if address is not None:
        check_address(address)


def parse_shapes(items: Iterable[str]) -> dict[str, int | tuple[int, ...]]:
    shapes: dict[str, int | tuple[int, ...]] = {}
    for item in items:
        name, _, text = (part.strip() for part in item.rpartition("="))
        # One kind of separator, and no leading zero: 1,024x768 and 1,024 are not lists of sizes.
        sizes = [size.strip() for size in re.split("," if "," in text else "[xX×*]", text.strip("()[], "))]
        if not name or not all(re.fullmatch(r"0|[1-9][0-9]{0,17}", size) for size in sizes):
            raise InputError(
                f"Cannot read --shape {item}. Give an input's shape, as in --shape input_ids=8x128, "
                "or a dimension's size, as in --shape batch=8, with no thousands separator."
            )
        _set_once(shapes, name, int(sizes[0]) if len(sizes) == 1 else tuple(map(int, sizes)), "--shape")
    return shapes


def parse_assignment(items: Sequence[str] | None, flag: str, field: str) -> dict[str, str] | None:
    """Items are a device for everything, KEY=DEVICE, or a JSON file: a mapping, or a plan with `field`."""
    if not items:
        return None
    keys: dict[str, str] = {}
    for item in items:
        if not is_json_path(item):
            key, _, device = item.rpartition("=")
            _set_once(keys, key.strip(), device.strip(), flag)
            continue
        document = _field_of(item, field, dict)
        if not isinstance(document, dict) or not all(isinstance(name, str) for name in document.values()):
            raise InputError(
                f'{item} is not what {flag} takes. Give a JSON object such as {{"encoder": "cuda:0"}}, '
                "with a device's name for each key, or a saved plan."
            )
        for key, device in document.items():
            _set_once(keys, key, device, flag)
    return keys


def parse_order(path: str) -> list[str]:
    order = _field_of(path, "order", list)
    if not isinstance(order, list) or not all(isinstance(name, str) for name in order):
        raise InputError(f"{path} is not what --order takes. Give a JSON list of op names, or a saved plan.")
    return order


def is_json_path(item: str) -> bool:
    """No device's name has a slash or ends in .json, while keys may."""
    last = item.rpartition("=")[2]
    return last.lower().endswith(".json") or "/" in last


def check_output(path: str | None, inputs: Iterable[str | None]) -> None:
    """Refuse now an output that could not be written later, or that is one of the command's inputs."""
    if path is None:
        return
    check_writable(path)
    output = os.path.expanduser(path)
    for source in (os.path.expanduser(source) for source in inputs if source):
        if os.path.isfile(output) and os.path.isfile(source) and os.path.samefile(output, source):
            raise InputError(f"-o {path} would overwrite the input {source}. Choose another name.")


def check_choices(runtime: str | None, objective: str | None) -> None:
    """Catch a typing error before the model is imported."""
    from placer.simulator.problem import ISSUE_MS, OBJECTIVES, check_choice

    if runtime is not None:
        check_choice("runtime", runtime, tuple(ISSUE_MS))
    if objective is not None:
        check_choice("objective", objective, OBJECTIVES)


def _set_once(table: dict[str, Any], key: str, value: object, source: str) -> None:
    if table.setdefault(key, value) != value:
        what = repr(key) if key else "the default"
        raise InputError(f"{source} sets {what} to both {table[key]} and {value}. Keep one.")


def _field_of(path: str, field: str, kind: type) -> Any:
    """The file's JSON, or only its `field` if it is a plan."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            _set_once(table, key, value, path)
        return table

    try:
        document = json.loads(read_text(path), object_pairs_hook=without_repeats, parse_int=float)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct it there.") from error
    is_plan = isinstance(document, dict) and isinstance(document.get(field), kind)
    return document[field] if is_plan else document
