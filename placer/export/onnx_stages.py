"""A plan as one ONNX file for each device, a list of them, and a runner."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper

from placer.errors import InputError
from placer.export import run_stages
from placer.export.onnx_files import Source, add_node, drafts, empty_like, matched_source, write_model
from placer.export.stages import check_nothing_streams, forward_edges, stage_devices
from placer.files import PathLike
from placer.graph.onnx_import.importer import with_shapes
from placer.graph.onnx_import.inputs import declared_type
from placer.graph.onnx_import.nodes import Call, Node, stored_names
from placer.graph.onnx_import.values import Value
from placer.simulator.record import PlanRecord


def split(record: PlanRecord, model: PathLike | ModelProto, folder: PathLike) -> list[Path]:
    """Write the folder, and return the stages' files in order."""
    source = matched_source(record, model)
    order = stage_devices(record, np.arange(len(source.devices)), forward_edges(record.graph))
    check_nothing_streams(record, "pipeline")
    outputs = [info.name for info in source.block.proto.output]
    live = _live_nodes(source.block.nodes, outputs)
    stages = {device: [node for node in live if source.devices[node] == device] for device in order}
    stages = {device: nodes for device, nodes in stages.items() if nodes} or {order[0]: []}
    types = _types(source, record)
    target = made_folder(folder)

    # An output that no node writes is an input or a weight, and the last stage hands it on.
    unwritten = set(outputs) - {name for node in live for name in node.outputs}
    listed = []
    with drafts(target, source.file) as draft:
        for number, (device, nodes) in enumerate(stages.items()):
            wanted = {*outputs, *_reads([node for node in live if source.devices[node] != device])}
            results = [name for node in nodes for name in node.outputs if name in wanted]
            results += sorted(unwritten) if number == len(stages) - 1 else []
            listed.append({"file": f"stage-{number}.onnx", "device": record.machine.devices[device].name})
            write_model(_stage(source, nodes, results, types), source.file, draft / listed[-1]["file"])
        manifest = {"format": run_stages.FORMAT, "version": run_stages.VERSION, "outputs": outputs}
        (draft / run_stages.MANIFEST).write_text(json.dumps(manifest | {"stages": listed}, indent=2) + "\n")
        shutil.copyfile(run_stages.__file__, draft / "run_stages.py")
    return [target / stage["file"] for stage in listed]


def made_folder(folder: PathLike) -> Path:
    path = Path(folder).expanduser()
    try:
        path.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}. Choose another place.") from error
    return path


def _reads(nodes: Sequence[Node]) -> list[str]:
    return list(dict.fromkeys(name for node in nodes for name in (*node.inputs, *node.captures) if name))


def _live_nodes(nodes: Sequence[Node], outputs: Sequence[str]) -> list[Node]:
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(_reads([node]))
    return live[::-1]


def _types(source: Source, record: PlanRecord) -> dict[str, ValueInfoProto]:
    """The model's own inputs and outputs as it declares them, and any other value with open dimensions."""
    graph, read = source.block.proto, set(_reads(source.block.nodes))
    # The graph keeps only a sequence's total size.
    sequences = {info.name for info in graph.input if info.type.HasField("sequence_type")}
    shapes = {name: shape for name, shape in record.graph.input_shapes.items() if name in read - sequences}
    program, _ = with_shapes(source.file, shapes, guessed=sequences)
    any_rank = {value for value in program.inputs if not value.exact}
    found: dict[str, ValueInfoProto] = {}
    for call in program.calls:
        if _rank_may_vary(call) or not any_rank.isdisjoint(call.operands):
            any_rank.update(call.results)
        found |= {value.name: _open_type(value, value not in any_rank) for value in call.results}
    return found | {info.name: info for info in (*graph.output, *graph.input)}


def _rank_may_vary(call: Call) -> bool:
    """Whether other inputs than the planned ones could give a result of another rank."""
    if call.kind == "If":
        for outputs in zip(*(body.proto.output for body in call.node.bodies.values()), strict=True):
            one, other = (declared_type(info.type)[1] for info in outputs)
            if one is None or other is None or len(one) != len(other):
                return True
    if call.kind not in ("Squeeze", "Unsqueeze") and not call.kind.startswith("Reduce"):
        return False
    if (axes := call.optional(1)) is not None:
        return not axes.constant
    return call.kind == "Squeeze" and call.node.attribute("axes") is None


def _open_type(value: Value, has_rank: bool) -> ValueInfoProto:
    if value.items is not None:
        return helper.make_tensor_sequence_value_info(value.name, value.element, None)
    dims = [None] * len(value.shape) if has_rank and value.exact else None
    return helper.make_tensor_value_info(value.name, value.element, dims)


def _stage(
    source: Source, nodes: Sequence[Node], results: Sequence[str], types: Mapping[str, ValueInfoProto]
) -> ModelProto:
    whole, model = source.block.proto, empty_like(source.file.proto)
    graph, written = model.graph, {name for node in nodes for name in node.outputs}
    needed = dict.fromkeys(name for name in (*_reads(nodes), *results) if name not in written)
    graph.initializer.extend(tensor for tensor in whole.initializer if tensor.name in needed)
    graph.sparse_initializer.extend(each for each in whole.sparse_initializer if each.values.name in needed)
    hidden = stored_names(whole) - {info.name for info in whole.input}
    graph.input.extend(types[name] for name in needed if name not in hidden)
    graph.output.extend(types[name] for name in results)
    inner = written - set(results)
    graph.value_info.extend(info for info in whole.value_info if info.name in inner)
    for node in nodes:
        add_node(model, node)
    return model
