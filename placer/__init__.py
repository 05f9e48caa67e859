"""Learned placement of a model's ops on CPUs and GPUs.

Names load on first use, so `import placer` brings in neither torch nor numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from placer import plot
    from placer.api.applying import apply, unapply
    from placer.api.benchmarking import benchmark
    from placer.api.comparing import compare
    from placer.api.gym import environment
    from placer.api.hugging_face import load_hf
    from placer.api.placing import place
    from placer.api.plan import Plan
    from placer.api.profiling import profile
    from placer.api.simulating import simulate
    from placer.cost.profile import Profile
    from placer.errors import InputError, NoFitError, PlacerError, PlacerWarning
    from placer.graph.graph import Graph
    from placer.graph.hf_import import from_hf
    from placer.graph.networkx_exchange import from_networkx
    from placer.graph.onnx_import import from_onnx
    from placer.graph.torch_import import from_torch
    from placer.machine.machine import Machine
    from placer.runtime.measured import Measured

__all__ = [
    "Graph",
    "InputError",
    "Machine",
    "Measured",
    "NoFitError",
    "PlacerError",
    "PlacerWarning",
    "Plan",
    "Profile",
    "apply",
    "benchmark",
    "compare",
    "environment",
    "from_hf",
    "from_networkx",
    "from_onnx",
    "from_torch",
    "load_hf",
    "place",
    "plot",
    "profile",
    "simulate",
    "unapply",
]

_MODULES = {
    "Graph": "graph.graph",
    "InputError": "errors",
    "Machine": "machine.machine",
    "Measured": "runtime.measured",
    "NoFitError": "errors",
    "PlacerError": "errors",
    "PlacerWarning": "errors",
    "Plan": "api.plan",
    "benchmark": "api.benchmarking",
    "Profile": "cost.profile",
    "apply": "api.applying",
    "compare": "api.comparing",
    "environment": "api.gym",
    "from_hf": "graph.hf_import",
    "from_networkx": "graph.networkx_exchange",
    "from_onnx": "graph.onnx_import",
    "from_torch": "graph.torch_import",
    "load_hf": "api.hugging_face",
    "place": "api.placing",
    "profile": "api.profiling",
    "simulate": "api.simulating",
    "unapply": "api.applying",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "plot":
            return import_module("placer.plot")
        if name not in _MODULES:
            raise AttributeError(f"module 'placer' has no attribute {name!r}")
        return getattr(import_module(f"placer.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*__all__, *globals()})
