"""Hands a plan to the user."""

from placer.api.plan import Plan
from placer.cli.terminal import show, show_json, tell
from placer.errors import InputError
from placer.interrupts import interrupts_held
from placer.simulator.plan_file import plan_fields


@interrupts_held()
def deliver(plan: Plan, output: str | None, as_json: bool) -> None:
    """Save first, in case nobody reads stdout; and print even if saving fails."""
    try:
        if output is not None:
            plan.save(output)
    except InputError:
        show_plan(plan, None, as_json)
        raise
    show_plan(plan, output, as_json)


@interrupts_held()
def show_plan(plan: Plan, saved_to: str | None, as_json: bool) -> None:
    if as_json:
        show_json(plan_fields(plan._record))
        return
    show(str(plan))
    if saved_to is not None:
        tell(f"Saved the plan to {saved_to}.")
