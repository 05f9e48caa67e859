"""`placer place`."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Annotated, Any

from typer import Option

import placer
from placer.cli import options
from placer.cli.progress import progress_bar
from placer.cli.terminal import show_plan
from placer.errors import InputError


@options.with_model_flags()
def place(
    model: options.Model,
    machine: options.MachineSpec = None,
    output: Annotated[str | None, options.output("Save the plan as JSON.")] = None,
    flags: options.ModelFlags = options.NO_FLAGS,
    method: Annotated[
        str, Option(metavar="NAME", help="auto, or another method such as heft, anneal or exact.")
    ] = "auto",
    objective: options.Objective = None,
    runtime: options.Runtime = None,
    time_limit: Annotated[
        float | None,
        Option(metavar="SECONDS", help="When to stop. Default: once it converges, or 10. None with --evals."),
    ] = None,
    evals: Annotated[
        int | None,
        Option(metavar="N", help="Stop after N evaluations. Alone, it makes a run repeatable."),
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The search's random seed.")] = 0,
    pins: Annotated[
        list[str] | None,
        Option(
            "--pin",
            metavar="KEY=DEVICE",
            help="Fix an op, weight, module or glob to a device; or a JSON file of such keys. Repeatable.",
        ),
    ] = None,
    start: Annotated[
        str | None,
        Option(metavar="PLAN", help="Improve on this plan, as after a device is lost or added."),
    ] = None,
    target: Annotated[
        str | None,
        Option(metavar="NAME", help="Keep to what device-map, onnxruntime or pipeline can express, or none."),
    ] = None,
    margin: options.Margin = None,
    profile: options.ProfilePath = None,
    measure: Annotated[
        bool, Option("--measure", help="Run the best plans here, and choose by their real step times.")
    ] = False,
    every_sample: Annotated[
        bool, Option("--every-sample", help="With --measure, run every placement that the search tries.")
    ] = False,
    llama_bin: options.LlamaBin = None,
    ray: options.Ray = None,
    policy: Annotated[
        str | None,
        Option(metavar="FILE", help="A policy from `placer pretrain`. Default: the shipped one."),
    ] = None,
    min_gain: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="What a more complicated plan must save, as in 0.05. Default: the prediction's error.",
        ),
    ] = None,
    microbatches: options.Microbatches = None,
    schedule: options.Schedule = None,
    recompute: options.Recompute = None,
    as_json: options.Json = False,
) -> None:
    """Search for a fast, simple placement that fits.

    Ctrl-C ends the search with the best plan so far. A long search also saves to -o as it goes, and --start
    resumes from that file. Exits with 2 for bad input, and 3 if nothing fits.
    """
    from placer.api.measuring import Evaluator
    from placer.api.plan.assignments import kept_pins
    from placer.api.saving import UnsavedPlanError
    from placer.cli.models import load_model, runnable
    from placer.graph.gguf import gguf_model, is_gguf
    from placer.runtime.llama_cpp import LlamaCpp

    devices = None if machine is None else placer.Machine.load(machine)
    times = None if profile is None else placer.Profile.load(profile)
    if every_sample and not measure:
        raise InputError("--every-sample says what --measure runs. Add --measure, or leave it out.")
    if ray is not None and not measure:
        raise InputError("--ray spreads the runs of --measure. Add --measure, or leave it out.")
    options.check_ray(ray)
    options.check_output(output, [options.model_path(model), machine, profile, policy, *(pins or ())])
    options.check_choices(runtime, objective)
    pin = options.parse_assignment(pins, "--pin", "devices")
    with progress_bar("Reading the model"):
        graph, saved, _ = loaded = load_model(model, flags)
    evaluator: Evaluator | None = None
    if llama_bin is not None and not (measure and is_gguf(graph)):
        raise InputError("--llama-bin is for --measure with a GGUF file. Add that, or leave it out.")
    if measure and is_gguf(graph):
        if ray is not None:
            raise InputError("--ray spreads the runs of a PyTorch module. Leave it out for a GGUF file.")
        evaluator = LlamaCpp(gguf_model(graph).path, llama_bin, every_sample)
    elif measure:
        evaluator = _evaluator(runnable(loaded, model), every_sample, ray)
    if saved is not None:
        devices = devices or saved.machine
        runtime, objective = runtime or saved.runtime, objective or saved.objective
        pin, target = kept_pins(saved, devices) if pin is None else pin, target or saved.target
        microbatches = saved.microbatches if microbatches is None else microbatches
    if microbatches is None and start is not None:
        microbatches = placer.Plan.load(start).microbatches
    try:
        # A model that runs may print.
        with progress_bar("Starting the search") as progress, redirect_stdout(sys.stderr):
            plan = placer.place(
                graph,
                devices,
                method=method,
                objective=objective or "latency",
                runtime=runtime,
                time_limit=time_limit,
                evals=evals,
                seed=seed,
                pin=pin,
                start=start,
                output=output,
                target=target,
                margin=margin,
                profile=times,
                evaluator=evaluator,
                policy=policy,
                progress=progress,
                min_gain=min_gain,
                microbatches=1 if microbatches is None else microbatches,
                schedule=schedule,
                recompute=options.parse_recompute(recompute),
            )
    except UnsavedPlanError as error:
        show_plan(error.plan, as_json)
        raise
    show_plan(plan, as_json, saved_to=output)


def _evaluator(given: Mapping[str, Any], every_sample: bool, ray: str | None) -> "placer.Measured":
    from torch import nn

    if not isinstance(given["model"], nn.Module):
        raise InputError(
            "--measure runs a PyTorch module, so MODEL has to be a file.py:function that returns one. For an "
            "ONNX or an exported model, use `placer profile` and --profile."
        )
    shared = {key: given[key] for key in ("model", "args", "kwargs", "loss", "autocast") if key in given}
    return placer.Measured(**shared, every_sample=every_sample, ray=ray)
