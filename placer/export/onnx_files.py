"""Matches a plan with its ONNX model, and writes models without loading their external weights."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto, NodeProto, TensorProto, helper

from placer.errors import InputError
from placer.files import PathLike, flush_to_disk
from placer.graph.graph import Stage
from placer.graph.onnx_import.model_file import ModelFile, open_model, stored_tensors
from placer.graph.onnx_import.nodes import Block, Node, main_block, opset_versions
from placer.simulator.record import PlanRecord

MOST_INLINE_BYTES = 3 * 2**29
"""protobuf cannot write 2 GiB, so the weights of a model above this go into a file beside it."""

_SMALL_BYTES = 2**14  # stays in the model: shape inference may need it, and cannot read other files
_ALIGNMENT = 2**16  # lets every system map a weight into memory
_CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class Source:
    file: ModelFile
    block: Block
    devices: Mapping[Node, int]


def matched_source(record: PlanRecord, model: PathLike | ModelProto) -> Source:
    graph = record.graph
    if graph.source != "onnx":
        raise InputError(
            f"This export needs a plan for an ONNX model, and this plan's graph is from {graph.source}. "
            "Export the model to ONNX, and plan with placer.from_onnx."
        )
    file = open_model(model)
    block = main_block(file.proto)
    forward = int((graph.ops.stage == Stage.FORWARD).sum())
    planned = {(graph.ops.names[op], graph.ops.kinds[op]): op for op in range(forward)}
    found = {(node.name, node.proto.op_type): node for node in block.nodes}
    for name, kind in sorted(planned.keys() ^ found.keys())[:1]:
        raise InputError(
            f"The plan was made for another model ({graph.name}): only "
            f"{file.name if (name, kind) in found else 'the plan'} has the {kind} node {name!r}. "
            "Give the model that was planned, or plan this one."
        )
    return Source(file, block, {node: int(record.op_devices[planned[key]]) for key, node in found.items()})


def empty_like(source: ModelProto) -> ModelProto:
    """All but the graph's contents. The importer has inlined functions, so their operator sets are needed."""
    model = ModelProto(
        **{
            field.name: value
            for field, value in source.ListFields()
            if field.name not in ("graph", "opset_import")
        }
    )
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in opset_versions(source).items())
    model.graph.name = source.graph.name or "model"
    return model


def add_node(model: ModelProto, node: Node) -> NodeProto:
    """Under the name that the plan has for it."""
    copy: NodeProto = model.graph.node.add()
    copy.CopyFrom(node.proto)
    copy.name = node.name
    return copy


@contextmanager
def drafts(folder: Path, source: ModelFile) -> Iterator[Path]:
    """A folder whose files move into `folder` once all are written. None may replace a file of the source."""
    kept = {source.path, *map(source.external_file, stored_tensors(source.proto))}
    try:
        with tempfile.TemporaryDirectory(prefix=".placer-", dir=folder) as drafted:
            yield Path(drafted)
            names = sorted(os.listdir(drafted), key=lambda name: not name.endswith(".data"))
            for target in (folder / name for name in names):
                if target.exists() and any(file and target.samefile(file) for file in kept):
                    raise InputError(f"Writing {target} would overwrite the model. Choose another name.")
            for name in names:
                flush_to_disk(Path(drafted, name))
            for name in names:
                os.replace(Path(drafted, name), folder / name)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another place.") from error


def write_model(model: ModelProto, source: ModelFile, path: Path) -> None:
    """Weights that the source keeps in other files go to `path` + ".data". This changes `model`."""
    tensors = list(stored_tensors(model))
    is_large = sum(len(tensor.raw_data) for tensor in tensors) > MOST_INLINE_BYTES
    data = path.with_name(f"{path.name}.data")
    with data.open("wb") as stream:
        for tensor in tensors:
            if tensor.data_location == TensorProto.EXTERNAL:
                _store(tensor, *_external_bytes(source, tensor), stream, data.name)
            elif is_large and len(raw := tensor.raw_data) > _SMALL_BYTES:
                _store(tensor, len(raw), [raw], stream, data.name)
    if not data.stat().st_size:
        data.unlink()
    path.write_bytes(model.SerializeToString())


def _external_bytes(source: ModelFile, tensor: TensorProto) -> tuple[int, Iterator[bytes]]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file = source.external_file(tensor)
    if file is None:
        raise InputError(
            f"{source.name} keeps the weight {tensor.name!r} in {entries.get('location')!r}, which was not "
            "found. Give the model's path, with that file beside it."
        )
    span = (
        entries.get("offset", "0"),
        entries.get("length", str(source.stored_value(tensor.name, tensor).size_bytes)),
    )
    if not all(map(str.isdecimal, span)) or sum(map(int, span)) > file.stat().st_size:
        raise InputError(f"{file} ends before the weight {tensor.name!r} does. Download or export it again.")
    offset, length = map(int, span)

    def chunks() -> Iterator[bytes]:
        with file.open("rb") as stream:
            stream.seek(offset)
            for start in range(0, length, _CHUNK_BYTES):
                yield stream.read(min(_CHUNK_BYTES, length - start))

    return length, chunks()


def _store(tensor: TensorProto, length: int, chunks: Iterable[bytes], stream: BinaryIO, name: str) -> None:
    for field in ("raw_data", "external_data", "data_location"):
        tensor.ClearField(field)
    if length <= _SMALL_BYTES:
        tensor.raw_data = b"".join(chunks)
        return
    stream.write(bytes(-stream.tell() % _ALIGNMENT))
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", name), ("offset", stream.tell()), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    stream.writelines(chunks)
