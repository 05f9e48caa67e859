"""`from_onnx`, and its warning about what had to be estimated."""

import warnings
from collections.abc import Container, Iterator, Sequence

from onnx import ModelProto

from placer.errors import InputError, PlacerWarning, some_of
from placer.files import PathLike
from placer.graph.builder import collector_paused
from placer.graph.dtypes import dtype_named
from placer.graph.graph import Graph
from placer.graph.onnx_import.assembly import assemble
from placer.graph.onnx_import.inference import Program, infer
from placer.graph.onnx_import.inputs import Shapes, input_values
from placer.graph.onnx_import.kernels import forward_kernels
from placer.graph.onnx_import.model_file import ModelFile, open_model
from placer.graph.onnx_import.nodes import Call, main_block
from placer.graph.onnx_import.precision import change_precision, within
from placer.graph.onnx_import.trial import Trial, TrialError, run_trial


@collector_paused()
def from_onnx(
    model: PathLike | ModelProto,
    shapes: Shapes | None = None,
    training: bool = False,
    *,
    dtype: object = None,
    autocast: object = None,
) -> Graph:
    """The graph of one step of an ONNX model, with an op for each node. `model` is left unchanged.

    `shapes` sets what the file leaves open, by input (`{"input_ids": (8, 128)}`) or by dimension
    (`{"batch": 8}`). `training` adds the backward pass from all floating outputs, and Adam's update.
    `dtype` gives the graph of the model converted to that floating-point type, and `autocast` that of mixed
    precision; each is a name such as "bfloat16", or a torch dtype.
    Shapes that depend on data come from one onnxruntime run; whatever is only an estimate is named in
    one `PlacerWarning`.
    """
    stored, computed = dtype_named(dtype, "dtype"), dtype_named(autocast, "autocast")
    file = open_model(model)
    program, notes = with_shapes(file, shapes)
    change_precision(program, stored, computed)
    builder = assemble(file.name, program, training)
    graph = builder.build()
    unruled = [
        inner
        for call, op in zip(program.calls, builder.ops, strict=False)
        if any(kernel.family == "unknown" for kernel in op.kernels)
        for inner in _unruled(call, training)
    ]
    if unruled:
        notes.insert(0, _unruled_note(unruled))
    if notes:
        warnings.warn(f"{file.name}: " + "\n".join(notes), PlacerWarning, stacklevel=3)
    return graph


def with_shapes(
    file: ModelFile, shapes: Shapes | None, guessed: Container[str] = ()
) -> tuple[Program, list[str]]:
    block = main_block(file.proto)
    inputs, sizes = input_values(block, shapes, guessed)
    program = infer(file, block, inputs, sizes, Trial())
    if not program.estimated:
        return program, []
    gaps = set(program.estimated)
    wanted = [
        call.node
        for call in program.calls
        if any(
            inner.node in gaps or not all(each.exact for each in inner.results) for inner in within([call])
        )
    ]
    try:
        program = infer(file, block, inputs, sizes, run_trial(file, block, inputs, wanted))
        reason = "a trial run did not show them"
    except TrialError as error:
        reason = f"the model could not be run to find them ({error})"
    if not program.estimated:
        return program, []
    # Inside a body, the node may be on a path that these inputs never take.
    for call in filter(set(program.calls).__contains__, program.misfits):
        seen = ", ".join(str(value.shape) for value in call.operands)
        raise InputError(
            f"The node {call.node.name!r} ({call.kind}) cannot take inputs of shapes {seen}. "
            "Check that the input shapes are ones that the model was exported for."
        )
    nodes = some_of(f"{node.name} ({node.kind})" for node in program.estimated)
    return program, [
        f"Sizes from {nodes} onwards are estimates, because {reason}. For exact ones, make the model "
        "run in onnxruntime with these input shapes, or declare those shapes in its value_info."
    ]


def _unruled(call: Call, training: bool) -> Iterator[Call]:
    for inner in within([call]):
        if not inner.bodies and any(
            kernel.family == "unknown" for kernel in forward_kernels(inner, training)
        ):
            yield inner


def _unruled_note(calls: Sequence[Call]) -> str:
    names: dict[str, list[str]] = {}
    for call in calls:
        names.setdefault(call.kind, []).append(call.node.name)
    listed = ", ".join(f"{kind} ({some_of(nodes, 3)})" for kind, nodes in names.items())
    return (
        f"No cost rule covers {listed}, so the time of each is estimated from the sizes of its tensors. "
        "If they do much arithmetic, export them as standard operators."
    )
