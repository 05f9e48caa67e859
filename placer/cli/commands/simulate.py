"""`placer simulate`."""

from typing import Annotated

from typer import Option

import placer
from placer.cli import options
from placer.cli.progress import progress_bar
from placer.cli.terminal import saved_first, show_plan


@options.with_model_flags()
def simulate(
    model: options.Model,
    machine: options.MachineSpec = None,
    devices: Annotated[
        list[str] | None,
        Option(
            metavar="WHERE",
            help="Where ops run: DEVICE, KEY=DEVICE or a JSON file. Repeatable. Default: the first device.",
        ),
    ] = None,
    weights: Annotated[
        list[str] | None,
        Option(
            metavar="WHERE",
            help="Where weights live, in the same forms. Default: with their first reader.",
        ),
    ] = None,
    order: Annotated[
        str | None,
        Option(metavar="FILE", help="A JSON list of the ops. Default: the program's order."),
    ] = None,
    device_map: Annotated[
        str | None, Option(metavar="MAP", help="accelerate's map: a JSON file, auto or sequential.")
    ] = None,
    llama_cpp: Annotated[
        str | None,
        Option(metavar="FLAGS", help='For a GGUF file, llama.cpp\'s flags, as in "-ngl 99 -cmoe".'),
    ] = None,
    output: Annotated[str | None, options.output("Save the plan as JSON.")] = None,
    flags: options.ModelFlags = options.NO_FLAGS,
    objective: options.Objective = None,
    runtime: options.Runtime = None,
    margin: options.Margin = None,
    profile: options.ProfilePath = None,
    microbatches: options.Microbatches = None,
    schedule: options.Schedule = None,
    recompute: options.Recompute = None,
    as_json: options.Json = False,
) -> None:
    """Say what a given placement costs, whether or not it fits.

    A saved plan as MODEL brings its own machine, placement, order and settings, and each flag
    replaces one of them.
    """
    from placer.api.simulate import with_settings_of
    from placer.cli.models import load_model
    from placer.simulator.llama_cpp.assigning import planned_layout
    from placer.simulator.llama_cpp.flags import flags_of

    chosen = None if machine is None else placer.Machine.load(machine)
    times = None if profile is None else placer.Profile.load(profile)
    options.check_output(
        output,
        [options.model_path(model), machine, profile, order, device_map, *(devices or ()), *(weights or ())],
    )
    options.check_choices(runtime, objective)
    op_keys = options.parse_assignment(devices, "--devices", "devices")
    weight_keys = options.parse_assignment(weights, "--weights", "weights")
    ops = None if order is None else options.parse_order(order)
    with progress_bar("Reading the model"):
        graph, record, _ = load_model(model, flags)
    is_unchanged = op_keys is None and weight_keys is None and device_map is None
    words: str | list[str] | None = llama_cpp
    if record is not None:
        saved = placer.Plan(record)
        chosen = chosen or saved.machine
        runtime, objective = runtime or saved.runtime, objective or saved.objective
        microbatches = saved.microbatches if microbatches is None else microbatches
        if runtime == saved.runtime:
            schedule, recompute = schedule or saved.schedule, recompute or list(saved.recomputed)
        if record.llama_cpp is not None and is_unchanged:
            words = flags_of(*planned_layout(record)) if llama_cpp is None else llama_cpp
        elif op_keys is None and device_map is None:
            op_keys, weight_keys = saved.devices, saved.weights if weight_keys is None else weight_keys
        if ops is None and record.execution.order_is_free and runtime != "eager":
            ops = saved.order
    with progress_bar("Simulating"):
        plan = placer.simulate(
            graph,
            chosen or placer.Machine.detect(),
            op_keys,
            weights=weight_keys,
            order=ops,
            device_map=options.parse_device_map(device_map),
            llama_cpp=words,
            objective=objective or "latency",
            runtime=runtime,
            margin=margin,
            profile=times,
            microbatches=1 if microbatches is None else microbatches,
            schedule=schedule,
            recompute=options.parse_recompute(recompute),
        )
        if record is not None and is_unchanged and llama_cpp is None:
            plan = with_settings_of(record, plan)
    with saved_first("plan", output, plan.save, quiet=as_json):
        show_plan(plan, as_json)
