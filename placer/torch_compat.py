"""Every private torch API that placer uses, each with the reason that no public one serves.

Nothing here changes torch. Importing the module checks that this torch has all of them.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from placer.errors import PlacerError

TESTED = "torch>=2.11,<2.17"

F = TypeVar("F", bound=Callable[..., Any])
SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def _unsupported(cause: object) -> PlacerError:
    return PlacerError(
        f"placer cannot work with torch {torch.__version__}: {cause}. "
        f'Install a release that it was tested with: pip install "{TESTED}"'
    )


def _needed(path: str) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        raise _unsupported(f"it has no torch.{path}") from None


# Dispatch modes, fake tensors, operators' types and pytrees are documented, but only under these names.
try:
    from torch._ops import HigherOrderOperator as HigherOrderOperator
    from torch._ops import OpOverload as OpOverload
    from torch._subclasses import fake_tensor
    from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
    from torch._subclasses.fake_tensor import DynamicOutputShapeException as DynamicOutputShapeException
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch._subclasses.fake_tensor import UnsupportedFakeTensorException, UnsupportedOperatorException
    from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
    from torch.utils._device import _device_constructors
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes
    from torch.utils._pytree import tree_map_only as tree_map_only
    from torch.utils._pytree import tree_unflatten as tree_unflatten
except ImportError as error:
    raise _unsupported(error) from None

FAKE_TENSOR_LOGGER = fake_tensor.__name__
FAKE_TENSOR_LIMITS = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
    UnsupportedFakeTensorException,
)
"""What a run on fake tensors raises where it needs real ones."""

FACTORIES = frozenset(_device_constructors())
"""The functions that make a tensor on `device=`. torch keeps the only list."""

# These aten ops reach a dispatch mode like any other, and need rules of their own.
ASSERT_METADATA = _needed("ops.aten._assert_tensor_metadata.default")
GROUPED_MM = _needed("ops.aten._grouped_mm.default")
READ_SCALAR = _needed("ops.aten._local_scalar_dense.default")

SCALER_FUNCTIONS = (_needed("_amp_foreach_non_finite_check_and_unscale_").__name__, "_fused_")
"""Prefixes of the functions to which `GradScaler` gives its scale. It has no hooks."""


# Modes. The public way to leave one is to end its `with` block, which a mode cannot do from inside.

without_dispatch_modes = _disable_current_modes
without_torch_dispatch = _needed("_C._DisableTorchDispatch")
without_torch_function = _needed("_C.DisableTorchFunction")
without_subclass_functions = _needed("_C.DisableTorchFunctionSubclass")
is_in_transform: Callable[[], bool] = _needed("_C._are_functorch_transforms_active")
_mode_count = _needed("_C._len_torch_function_stack")
_mode_at = _needed("_C._get_function_stack_at")


def innermost_function_mode() -> TorchFunctionMode | None:
    depth = _mode_count()
    return _mode_at(depth - 1) if depth else None


class UnguardedDispatchMode(TorchDispatchMode):
    """A mode that saves the time of turning the compiler off, for use where it is off already."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


without_script_fusion = partial(_needed("jit.optimized_execution"), False)
"""TorchScript otherwise fuses a function's ops into one autograd node after its first calls. Undocumented."""


def constant_under_compile(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


# Tensors. There is no public way to ask whether one was written to, or what it is a view of.

GRADIENT_HOOKS = "_backward_hooks"
"""Autograd clears this attribute while it holds the tensor's lock. A mode that reads `grad_fn` then hangs."""

for _name in ("_version", "_base", "_nnz", GRADIENT_HOOKS):
    _needed(f"Tensor.{_name}")

is_alias_of: Callable[[Tensor, Tensor], bool] = _needed("_C._is_alias_of")
can_assign_data: Callable[[Tensor, Tensor], bool] = _needed("_has_compatible_shallow_copy_type")
_subclass = _needed("Tensor._make_subclass")
wrapper_tensor = _needed("Tensor._make_wrapper_subclass")  # the documented way to make one with no storage
is_transformed: Callable[[Tensor], bool] = _needed("_C._functorch.is_functorch_wrapped_tensor")
untransformed: Callable[[Tensor], Tensor] = _needed("_C._functorch.get_unwrapped")


def fake_tensor_maker(mode: FakeTensorMode, device: torch.device) -> Callable[[Tensor], FakeTensor]:
    """`FakeTensor(mode, meta, device)` as a function of `meta`. That constructor takes many times as long."""
    with without_torch_dispatch():
        attributes = vars(FakeTensor(mode, torch.empty(0, device="meta"), device))

    def make(meta: Tensor) -> FakeTensor:
        fake: FakeTensor = _subclass(FakeTensor, meta, dispatch_device=True, device_for_backend_keys=device)
        fake.__dict__ = attributes.copy()
        return fake

    return make


def version_of(tensor: Tensor) -> int | None:
    """A number that rises with each write. An inference tensor has none."""
    return None if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that autograd follows for a view."""
    return tensor._base


def stored_elements(sparse: Tensor) -> int:
    """The public `values()` refuses an uncoalesced tensor."""
    return sparse._nnz()


def gradient_hooks(tensor: Tensor) -> dict[int, Callable[..., Any]]:
    """What `register_hook` added. Only its handles are public."""
    return tensor._backward_hooks or {}


def schema_of(function: OpOverload) -> torch.FunctionSchema:
    """The only record of which arguments an op writes to."""
    return function._schema


# Autograd. It has no hook for the start of a checkpoint or of a custom function, only state that shows one.

next_node_number: Callable[[], int] = _needed("_C._autograd._get_sequence_nr")
running_node: Callable[[], Node | None] = _needed("_C._current_autograd_node")
will_run: Callable[[Node], bool] = _needed("_C._will_engine_execute_node")  # in this backward pass
backward_pass_id: Callable[[], int] = _needed("_C._current_graph_task_id")  # -1 outside any
with_version_kept = _needed("autograd._unsafe_preserve_version_counter")  # for a write of the same values
is_graph_retained: Callable[[], bool] = _needed("_C._autograd._get_current_graph_task_keep_graph")
_is_forward_ad_enabled = _needed("_C._is_fwd_grad_enabled")
_innermost_hooks = _needed("_C._autograd._top_saved_tensors_default_hooks")
for _name in ("_sequence_nr", "_input_metadata"):
    _needed(f"autograd.graph.Node.{_name}")


def node_number(node: Node) -> int:
    """What `next_node_number` was when this thread made the node."""
    return node._sequence_nr()


def output_metadata(node: Node) -> list[Any]:
    """The `shape`, `dtype` and `device` of each output of the node's op, which may have been freed."""
    metadata: list[Any] = node._input_metadata
    return metadata


# The public entry points check their arguments in Python, which takes longer than a small op.
run_engine = _needed("autograd.Variable._execution_engine.run_backward")


INPUT_SAVER = "_NoopSaveInputsBackward"
"""The node in which a non-reentrant checkpoint keeps its inputs in older releases. It never runs."""


def function_of(node: Any) -> Any:
    """The `autograd.Function` that made the node. Only its name is public."""
    return node._forward_cls


def is_in_custom_function() -> bool:
    """Whether an `autograd.Function`'s forward is running. It turns forward-mode differentiation off.

    So does inference mode, but `no_grad` does not.
    """
    return not _is_forward_ad_enabled()


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """The pack and unpack functions of the innermost `saved_tensors_hooks` block."""
    hooks: SavedTensorHooks | None = _innermost_hooks(False)
    return hooks


def checkpoint_hooks() -> SavedTensorHooks | None:
    """The innermost saved-tensor hooks, if they are a non-reentrant checkpoint's."""
    hooks = saved_tensor_hooks()
    return hooks if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" else None


def continue_with_hooks(hooks: SavedTensorHooks) -> None:
    """End the innermost `saved_tensors_hooks` block early, and open one that its own exit will end."""
    block = saved_tensors_hooks(*hooks)
    block.__exit__()
    block.__enter__()


# Modules. Their public methods cannot tell whether there are hooks, or replace a weight without side effects.

CALL_WITH_HOOKS = "_call_impl"
"""The method of a module that runs its hooks and its `forward`. An instance cannot replace `__call__`."""

WEIGHT_TABLES = ("_parameters", "_buffers", "_flat_weights")
"""The attributes in which torch keeps a module's weights."""

MODULE_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
"""Two modules that share these have the same weights and submodules."""

RECURRENT_CACHES = ("_flat_weights", "_flat_weight_refs")
"""The attributes that a recurrent layer sets for itself when it finds that its weights were replaced."""

GLOBAL_SETTINGS = (
    (vars(nn.modules.module), ["_global_forward_pre_hooks", "_global_forward_hooks"]),
    (vars(nn.utils.parametrize), ["_cache_enabled", "_cache"]),
)
"""The variables, each in its namespace, by which torch changes what any module computes."""

for _name in (f"Module.{CALL_WITH_HOOKS}", "RNNBase._init_flat_weights"):
    _needed(f"nn.{_name}")


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def has_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def has_forward_hooks(module: nn.Module) -> bool:
    """Before or after `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def forward_hook_keys(module: nn.Module) -> list[int]:
    """They change when a hook is added or removed."""
    return [*module._forward_pre_hooks, *module._forward_hooks]


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def forward_pre_hook_table(module: nn.Module) -> dict[Any, Any]:
    """A hook's handle cannot remove it from a copy of the module."""
    return module._forward_pre_hooks


def release_flat_weights(layers: Iterable[nn.RNNBase]) -> None:
    """A recurrent layer refers weakly to its weights, and such a tensor cannot be swapped."""
    for layer in layers:
        layer._flat_weight_refs = []


def relink_flat_weights(layer: nn.RNNBase) -> None:
    """Make the layer use the weights that it now holds.

    cuDNN wants them in one block, which would undo a plan that spreads them.
    """
    if len({weight.device for weight in layer.parameters()}) == 1:
        layer._init_flat_weights()
    else:
        layer._flat_weights = [getattr(layer, name, None) for name in layer._flat_weights_names]
        layer._flat_weight_refs = [None if it is None else weakref.ref(it) for it in layer._flat_weights]


def flat_arguments(module: nn.Module, args: Any, kwargs: Any) -> list[Any]:
    """A call's arguments, in the order of the placeholders of an exported program's module."""
    spec: Any = module._in_spec
    flat: list[Any] = spec.flatten_up_to((args, {name: kwargs[name] for name in spec.child(1).context}))
    return flat


_needed("export.ExportedProgram._get_flat_args_with_check")


def checked_arguments(program: torch.export.ExportedProgram, args: Any, kwargs: Any) -> list[Any]:
    """As `flat_arguments`, for the program itself. It raises if their shapes break the program's guards."""
    return list(program._get_flat_args_with_check(tuple(args), dict(kwargs))[0])


def keep_gpu_busy(cycles: int) -> None:
    """No public op takes a known time and no memory."""
    _needed("cuda._sleep")(cycles)


def group_timeout(group: Any) -> Any:
    """The `timeout` that a process group was made with, which a new group does not inherit."""
    return group._get_backend(group._device_types[0]).options._timeout
