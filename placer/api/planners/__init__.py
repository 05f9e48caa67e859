"""The search that `place` runs, which depends on what the runtime lets a plan decide."""

from collections.abc import Callable
from pkgutil import resolve_name

from placer.api.methods import FOR_PIPELINES
from placer.api.planners.request import Request
from placer.api.saving import Saver
from placer.errors import InputError
from placer.graph.components import diffusion_facts
from placer.simulator.record import PlanRecord

Planner = Callable[[Request, Saver], PlanRecord]

ANY_PLACEMENT = "placer.api.planners.recompute:plan_with_checkpoints"
DIFFUSION = "placer.api.planners.diffusion:plan_diffusion"
PLANNERS: dict[str, str] = {
    "pipeline": "placer.api.planners.pipeline:plan_pipeline",
    "llama.cpp": "placer.api.planners.llama_cpp:plan_llama_cpp",
}
"""By runtime, for those that can run only some placements. Each is imported on first use."""


def planner_for(request: Request) -> Planner:
    if request.method in FOR_PIPELINES and request.execution.runtime not in PLANNERS:
        raise InputError(f"The method {request.name} makes a pipeline. Use the runtime 'pipeline' with it.")
    default = ANY_PLACEMENT if diffusion_facts(request.graph) is None else DIFFUSION
    planner: Planner = resolve_name(PLANNERS.get(request.execution.runtime, default))
    return planner
