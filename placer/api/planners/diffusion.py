"""The planner for a diffusers pipeline, whose components take turns in a GPU's memory."""

from placer.api.planners.request import Request
from placer.api.planners.units import Offloading, plan_units
from placer.api.saving import Saver
from placer.graph.checkpoints import read_recompute
from placer.search.diffusion.baselines import diffusers_baselines
from placer.search.diffusion.planner import diffusion_starts
from placer.simulator.record import PlanRecord


def plan_diffusion(request: Request, saver: Saver) -> PlanRecord:
    read_recompute(request.graph, request.recompute)  # refuses any module, since this is inference
    offloading = Offloading(
        starts=lambda search, _: diffusion_starts(search),
        peers=lambda problem: {} if request.pin else diffusers_baselines(problem),
        in_real_runs=True,
    )
    return plan_units(request, saver, offloading)
